"""Capture runs in a test, with no backend, and assert on them. docs/test-an-agent.md shows how."""

from collections.abc import Iterator
from contextlib import suppress

from turnspan._offline.replay import replay
from turnspan._offline.testing.capture import Capture
from turnspan._offline.testing.captured_run import CapturedRun

__all__ = ["Capture", "CapturedRun", "replay"]

# Everything but the fixture works under any test runner.
with suppress(ImportError):
    import pytest

    @pytest.fixture
    def captured() -> Iterator[Capture]:
        """The runs that agents make during this test."""
        with Capture() as capture:
            yield capture

    __all__ += ["captured"]
