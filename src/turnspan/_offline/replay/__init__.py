"""Running a program again on the replies and results of a recorded run."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from re import Pattern
from types import TracebackType

from turnspan import _settings
from turnspan._base.errors import UsageError
from turnspan._offline.diff.text import Ignoring
from turnspan._offline.journal.reader import Journal
from turnspan._offline.replay import session
from turnspan._offline.replay.player import Player
from turnspan._offline.replay.selection import Recordings
from turnspan._offline.replay.verdict import Halt, Refusal, describe


class replay:
    """Inside the block, models and wrapped tools answer from a recorded run, and nothing is recorded.

    `run` is the start of a run's id, or `"last"`. `journal` is its folder: by default
    `TURNSPAN_JOURNAL`, else `.turnspan`. Text that matches a regular expression in `ignore` may differ.
    Raises `AssertionError`, with a diff, at the first request or tool call that is not the recorded one,
    and `ValueError` if the run cannot be replayed, or if a tool that is not wrapped would really run
    and `allow_unwrapped` is not set.

    With `live`, the real model answers from the first request that differs. The recorded tool calls
    may then come in any order, and `AssertionError` means that the agent acts differently.
    """

    def __init__(
        self,
        run: str,
        *,
        journal: str | os.PathLike[str] | None = None,
        ignore: str | Pattern[str] | Iterable[str | Pattern[str]] = (),
        allow_unwrapped: bool = False,
        live: bool = False,
    ) -> None:
        self._run, self._journal, self._live = run, journal, live
        self._ignoring, self._allow_unwrapped = Ignoring(ignore), allow_unwrapped
        self._in_force: list[tuple[Player, ExitStack]] = []

    def __enter__(self) -> None:
        __tracebackhide__ = True
        directory = self._journal or _settings.load({}).journal or _settings.DEFAULT_JOURNAL
        with Journal(Path(str(directory)).expanduser()) as journal:
            recordings = Recordings(journal, self._run, None)
        player = Player(recordings, self._ignoring, allow_unwrapped=self._allow_unwrapped, live=self._live)
        self._in_force.append((player, session.begin(player)))

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        __tracebackhide__ = True
        player, undoing = self._in_force.pop()
        with undoing:
            session.conclude(player)
        if player.trouble is None or isinstance(error, KeyboardInterrupt):
            return
        failure = UsageError if isinstance(player.trouble, Refusal) else AssertionError
        cause = None if isinstance(error, Halt) else error
        raise failure(describe(player.trouble, player.recordings.wanted)) from cause
