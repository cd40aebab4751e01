import pytest
from support import application
from support.traced import Traced

import turnspan


@pytest.fixture(params=["default", "application"], ids="{}_provider".format)
def provider(request):
    """Whose providers carry the spans and metrics: those that turnspan makes, or the application's own."""
    return request.param


@pytest.fixture
def traced(provider, receiver, monkeypatch):
    """As the shared `traced`, once for each kind of provider."""
    if provider == "default":
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        turnspan.instrument()
        yield Traced(receiver)
        return
    with application.providers(receiver.url) as providers:
        for name, value in application.ENVIRONMENT.items():
            monkeypatch.setenv(name, value)
        turnspan.instrument()
        yield Traced(receiver, *providers)
        turnspan.uninstrument()
