import pytest
from services.delivered import deliver
from services.recording import record, run_long_reads
from services.stack import OTLP_PORTS, Stack


@pytest.fixture(scope="session")
def recording():
    return record()


@pytest.fixture(scope="session")
def long_reads():
    return record(run_long_reads)


@pytest.fixture(scope="session", params=OTLP_PORTS)
def delivered(request, tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        yield deliver(stack, request.param)


@pytest.fixture
def stack(tmp_path):
    with Stack(tmp_path) as stack:
        yield stack
