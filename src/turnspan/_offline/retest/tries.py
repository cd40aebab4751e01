"""Trying each conversation's runs in order, and judging each try."""

import contextvars
import re
import secrets
import signal
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from turnspan._base.errors import Blocked, UsageError
from turnspan._model import names
from turnspan._model.recorded import RecordedRun, tags_of
from turnspan._offline.diff.text import Ignoring
from turnspan._offline.journal.family import cost_with_nested
from turnspan._offline.journal.reader import Journal
from turnspan._offline.printing.tables import SHORT_ID
from turnspan._offline.replay import session
from turnspan._offline.replay.new_runs import NewRuns
from turnspan._offline.replay.selection import Recordings
from turnspan._offline.replay.verdict import Refusal, answer_of
from turnspan._offline.retest.function import AgentFunction, in_words
from turnspan._offline.retest.opening import Habits, Opening
from turnspan._offline.retest.players import TryPlayer
from turnspan._runs import scope
from turnspan._runs.principal import Block, Principal
from turnspan._text.terminal import one_line
from turnspan._wrap.context import context

GRACE_SECONDS = 3.0  # how long a halted program gets to unwind
_KEPT_COLUMNS = 300


class Figures(NamedTuple):
    """The little that is kept of a run, old or new."""

    id: str
    turns: int = 0
    cost: Any = None
    answer: str | None = None

    @classmethod
    def of(cls, run: RecordedRun) -> "Figures":
        cost = run.span.attributes.get(names.RUN_TOTAL_COST, run.span.attributes.get(names.RUN_COST))
        return cls(run.id, len(run.turns), cost, one_line(answer_of(run) or "", _KEPT_COLUMNS))


class Try(NamedTuple):
    """How one try at a run went. For a refusal, `now` is the reason."""

    verdict: Literal["same", "differs", "refused"]
    old: Figures
    new: Figures | None = None
    turn: int | None = None
    recorded: str | None = None
    now: str | None = None
    is_reworded: bool = False
    is_cut_short: bool = True


@dataclass
class Retest:
    """Gives recorded runs to a function."""

    journal: Journal
    function: AgentFunction
    kept: NewRuns
    ignoring: Ignoring
    allow_unwrapped: bool
    measures_rate: bool  # recorded replies would hide how much the model varies
    habits: Habits = field(default_factory=Habits)

    def conversation(self, run_ids: list[str], selected: Collection[str]) -> Iterator[Try]:
        """Try a conversation's selected runs once, for as long as it goes as it did."""
        suffix, gap = _new_suffix(), None
        for run_id in run_ids:
            name, is_first = run_id[:SHORT_ID], run_id == run_ids[0]
            if run_id not in selected:
                gap = gap or f"it follows run {name} in its conversation, which is not selected"
            elif gap:
                yield self._refused(run_id, gap)
            else:
                template, tried = self.habits.template, self._try(run_id, suffix, is_first=is_first)
                if is_first and self.habits.template != template:  # stopped before any model was asked
                    tried = self._try(run_id, suffix := _new_suffix(), is_first=True)
                if tried.is_cut_short:
                    gap = f"it follows run {name} in its conversation, which did not get to its end"
                yield tried

    def _refused(self, run_id: str, reason: str) -> Try:
        return Try("refused", Figures(run_id, cost=cost_with_nested(self.journal, run_id)), now=reason)

    def _try(self, run_id: str, suffix: str, *, is_first: bool) -> Try:
        try:
            recordings = Recordings(self.journal, run_id, None, alone=True)
            opening = Opening(recordings.wanted, self.habits, is_first=is_first)
        except UsageError as error:
            return self._refused(run_id, re.sub(r"^cannot replay (run )?\w+: |\.$", "", str(error)))
        run = recordings.wanted.run
        user, conversation = map(run.span.attributes.get, (names.USER_ID, names.CONVERSATION_ID))
        # The function gets a new id, so that it neither reads nor adds to the real conversation's history.
        known_as = str(conversation or run_id)
        player = TryPlayer(recordings, self.ignoring, allow_unwrapped=self.allow_unwrapped, live=True)
        player.opening, patience, block = opening, _Patience(), Block()
        player.on_halt = patience.halted.set
        if self.measures_rate:
            player.ask_model_throughout()

        def ask() -> None:
            scope.current.set(scope.Scope(Principal(block=block)))  # marks all the work that this try starts
            with context(conversation, user, _permissions(run), tags_of(run.span.attributes)):
                user_id = None if user is None else str(user)
                self.function.ask(opening.question, conversation_id=known_as + suffix, user_id=user_id)

        crash = None
        with session.begin(player, self.kept):
            try:
                with patience:
                    contextvars.copy_context().run(ask)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and not patience.has_run_out:
                    raise
                crash = None if patience.halted.is_set() or isinstance(error, Blocked) else error
            finally:
                block.is_open = False
                session.conclude(player)
        return _judge(player, crash, is_halted=patience.halted.is_set())


def _judge(player: TryPlayer, crash: BaseException | None, *, is_halted: bool) -> Try:
    run, trouble, new_run = player.recordings.wanted.run, player.trouble, next(iter(player.new_runs), None)
    old, new = Figures.of(run), None if new_run is None else Figures.of(new_run)
    if crash is not None and (trouble is not None or run.span.error is None):
        return Try("refused", old, new, now=f"it crashed with {one_line(in_words(crash), _KEPT_COLUMNS)}")
    if isinstance(trouble, Refusal):
        return Try("refused", old, new, now=trouble.reason)
    if trouble is None:
        is_reworded = new_run is not None and answer_of(new_run) != answer_of(run)
        return Try("same", old, new, is_reworded=is_reworded, is_cut_short=is_halted)
    turn = trouble.turn or (new.turns if new else 0) or None  # a run that fails does so at its last turn
    return Try("differs", old, new, turn, trouble.recorded or old.answer, trouble.now or trouble.summary)


class IgnoringSuffix(Ignoring):
    """Takes a try's conversation id for the recorded one, in a prompt or a tool's arguments."""

    def __call__(self, text: str) -> str:
        return super().__call__(re.sub("-retest-[0-9a-f]{8}", "", text))


def _new_suffix() -> str:
    return f"-retest-{secrets.token_hex(4)}"


def _permissions(run: RecordedRun) -> list[str] | None:
    held = (span.attributes.get(names.PERMISSIONS_GRANTED) for span in run.spans())
    return next((list(map(str, each)) for each in held if isinstance(each, tuple | list)), None)


class _Patience:
    """Interrupts a halted function that does not return, as when it waits for a thread that was halted."""

    def __init__(self) -> None:
        self.halted, self._over, self.has_run_out = threading.Event(), threading.Event(), False

    def __enter__(self) -> None:
        threading.Thread(target=self._watch, args=(threading.get_ident(),), daemon=True).start()

    def _watch(self, caller: int) -> None:
        while not self._over.wait(GRACE_SECONDS):
            if self.has_run_out and hasattr(signal, "pthread_kill"):
                signal.pthread_kill(caller, signal.SIGINT)
            self.has_run_out = self.halted.is_set()

    def __exit__(self, *_: object) -> None:
        self._over.set()
