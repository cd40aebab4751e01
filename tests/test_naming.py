"""Runs are named after the application, whatever starts it."""

import sys

import pytest

from turnspan._base.naming import program_name


@pytest.mark.parametrize(
    "command",
    [
        "shop.py other:app",
        "/env/bin/uvicorn shop:app --host 127.0.0.1",
        "/env/uvicorn/__main__.py --loop fast:make --reload src.shop.api:app",
        "gunicorn -b unix:web.sock -k gevent -c python:conf shop.wsgi",
        "gunicorn --bind localhost:8000 --preload shop:create(debug=True)",
        "hypercorn services/shop.py:app",
        "celery -A shop worker",
        "celery --app=shop.tasks:queue worker -Q mail",
        "flask --app shop.py run",
        "fastapi run shop.py",
    ],
)
def test_the_application_gives_the_name(monkeypatch, command):
    monkeypatch.setattr(sys, "argv", command.split())

    assert program_name() == "shop"


def test_a_launcher_with_no_application_among_its_arguments(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["flask", "run"])
    assert program_name() == tmp_path.name
    monkeypatch.setenv("FLASK_APP", "shop:create")
    assert program_name() == "shop"
