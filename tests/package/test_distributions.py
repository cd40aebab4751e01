"""The wheel and the sdist hold what they should, and each way of installing gives a working turnspan."""

import email
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from readme_renderer import markdown

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
SDIST_FOLDERS = ["collector-config", "docs", "examples", "grafana", "src"]


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def tracked(*folders):
    return set(output_of("git", "-C", ROOT, "ls-files", "-z", *folders).split("\0")) - {""}


def git_url(folder):
    """Commits the tracked files afresh: the checkout may be shallow, or have changes not yet committed."""
    for name in tracked():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    output_of(*git, "init")
    output_of(*git, "add", ".")
    output_of(*git, "commit", "--message", "Add the files")
    return f"git+{folder.as_uri()}"


def code_blocks(page):
    return re.findall(r"```.*?```", page, re.DOTALL)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    output_of(UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


def test_both_pass_twine(built):
    checked = output_of(sys.executable, "-m", "twine", "check", "--strict", *built.values())

    assert checked.count("PASSED") == 2


def test_the_wheel_holds_all_of_src_and_the_licence(built):
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names = set(wheel.namelist())
    about = {name for name in names if ".dist-info/" in name}

    assert {f"src/{name}" for name in names - about} == tracked("src")
    assert "turnspan/py.typed" in names
    assert any(name.endswith("/licenses/LICENSE") for name in about)


def test_the_sdist_holds_nothing_stray(built):
    with tarfile.open(built["sdist"]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}

    top = {".gitignore", "CHANGELOG.md", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}
    assert names == top | tracked(*SDIST_FOLDERS)


def test_the_description_keeps_the_readmes_code_and_links_to_no_file(built):
    with zipfile.ZipFile(built["wheel"]) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        description = email.message_from_string(wheel.read(name).decode()).get_payload()
    addresses = re.findall(r'(?:href|src)="([^"]*)"', markdown.render(description))

    assert code_blocks(description) == code_blocks((ROOT / "README.md").read_text("utf-8")) != []
    assert [address for address in addresses if not address.startswith(("http://", "https://", "#"))] == []


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_it_installs_and_runs_outside_the_checkout(source, built, tmp_path):
    requirement = git_url(tmp_path / "repository") if source == "git" else built[source]
    python, turnspan = tmp_path / "venv/bin/python", tmp_path / "venv/bin/turnspan"
    output_of(UV, "venv", "--python", sys.executable, "venv")
    output_of(UV, "pip", "install", "--python", python, requirement)
    shutil.copytree(ROOT / "examples", "examples")

    assert str(tmp_path) in output_of(python, "-c", "import turnspan.testing; print(turnspan.__file__)")
    traced = output_of(turnspan, "run", "examples/support_agent.py")
    assert "missing_permission" in traced
    assert "turnspan: " not in traced
    output_of(turnspan, "verify")
    output_of(turnspan, "report", "--output", "report.html")
    assert "glass teapot" in Path("report.html").read_text("utf-8")
