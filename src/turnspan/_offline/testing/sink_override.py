"""Sending runs to a test in place of wherever they would go, and then putting everything back."""

from collections.abc import Callable, Sequence

from turnspan._deliver.destinations import override_sinks
from turnspan._model.entries import Sink
from turnspan._process import lifecycle
from turnspan._runs import active
from turnspan._runs.runtime import Runtime

_WRITING_SECONDS = 10.0  # the longest wait for spans that another thread is writing


class SinkOverride:
    """Sends runs to a test's sinks, from when it is made until `end`. It instruments if need be.

    `sinks_for` is asked as each run starts, even if the program calls `instrument` again meanwhile.
    """

    def __init__(self, sinks_for: Callable[[Runtime], Sequence[Sink]]) -> None:
        found, self._found_keywords = active.runtime, lifecycle.given_settings()
        self._found = None if found is None or found.only_guards else found.settings
        self._restore_sinks = override_sinks(
            lambda: [] if (runtime := active.runtime) is None else sinks_for(runtime)
        )
        if found is not None and self._found is not None:
            # The runtime stays, because stopping it would undo what `patch` has wrapped.
            found.runs.settle(_WRITING_SECONDS)
            return
        try:
            lifecycle.instrument()
        except BaseException:
            self._restore_sinks()
            raise

    def end(self) -> None:
        """Put back the destinations and the settings that were in force before."""
        replaced = active.runtime is None or active.runtime.settings is not self._found
        if replaced:
            lifecycle.uninstrument()
        self._restore_sinks()
        if replaced and self._found is not None:
            lifecycle.instrument(**self._found_keywords)


def end_open_runs(is_ours: Callable[[str], bool], *, wrapped_too: bool) -> None:
    """End the idle inferred runs whose id `is_ours`, and with `wrapped_too` all the others of ours.

    A run with no `@agent` that stopped short of an answer would otherwise wait for its timeout.
    """
    if (runtime := active.runtime) is None:
        return
    runtime.runs.settle(_WRITING_SECONDS)
    for run in runtime.runs.open_runs():
        if is_ours(run.id) and (wrapped_too or (run.state.is_inferred and not run.state.work_under_way)):
            run.end("exit")
