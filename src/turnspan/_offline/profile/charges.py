"""What each model call of a recorded run was billed for."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from turnspan._model import evidence, names
from turnspan._model.charges import Charge
from turnspan._model.entries import SpanData
from turnspan._model.recorded import RecordedRun, RecordedTurn, cut_count_of
from turnspan._model.records import BILLED_ONLY
from turnspan._offline.diff.requests import RequestRebuilder
from turnspan._offline.journal.carried import changed_system_messages, guess_carried
from turnspan._offline.profile.afresh import Accountant, spent_by
from turnspan._offline.profile.changes import detail_of
from turnspan._profile.sources import unplaced


class ChargedCall(NamedTuple):
    """A model call and its bill."""

    turn: int | None
    chat: SpanData
    charge: Charge
    detail: str | None  # of a miss: the first place that changed, as `PLACE: CHANGE`


def charges_of(run: RecordedRun) -> list[ChargedCall]:
    """Return each model call of a run, without those of its nested runs, in order of start."""
    chats: list[tuple[RecordedTurn | None, SpanData]] = [(t, chat) for t in run.turns for chat in t.chats]
    chats += [(None, span) for span in run.loose if span.role == "chat"]
    steps = {step.span_id: step for step in _steps_of(run)}
    requests = RequestRebuilder(steps.values())
    accountant = Accountant(RequestRebuilder(steps.values()))
    calls: list[ChargedCall] = []
    last_billed: SpanData | None = None
    for turn, chat in sorted(chats, key=lambda pair: pair[1].start):
        step = steps.get(chat.span_id)
        if (stored := evidence.CHARGE.read(chat)) is not None:
            charge = Charge.decoded(stored)
        elif turn is None or step is None:
            charge = Charge(unplaced(*spent_by(chat)))
        else:
            charge = accountant.charge(turn, step)
        miss = charge.miss
        detail = detail_of(miss.cause, last_billed, step, requests) if miss and last_billed and step else None
        calls.append(ChargedCall(turn.index if turn else None, chat, charge, detail))
        if step is not None and step.attributes.get(names.INPUT_TOKENS):
            last_billed = step
    return calls


def _steps_of(run: RecordedRun) -> Iterator[SpanData]:
    """Yield the calls that build on one another, each with a record of what it sent again."""
    for turn in run.turns:
        own = (chat for chat in turn.own_chats if chat.attributes.get(names.OPERATION) not in BILLED_ONLY)
        for position, chat in enumerate(chat for chat in own if not evidence.ASIDE.read(chat)):
            if evidence.CARRIED.read(chat) is not None and run.imported_from is None:
                yield chat
            elif (carried := guess_carried(uncut := _without_cut_system(chat))) is not None:
                yield replace(uncut, evidence={**chat.evidence, evidence.CARRIED.name: carried})
            elif position == 0:
                yield chat


def _without_cut_system(chat: SpanData) -> SpanData:
    """A system message that was cut to fit would seem to have shrunk, so the last one stands for it."""
    changed, offset = changed_system_messages(chat), chat.attributes.get(names.INPUT_OFFSET)
    if not (changed and isinstance(offset, int) and offset and cut_count_of(chat.attributes)):
        return chat
    content = {**chat.content, names.INPUT_MESSAGES: chat.content[names.INPUT_MESSAGES][changed:]}
    return replace(
        chat, content=content, attributes={**chat.attributes, names.INPUT_OFFSET: offset + changed}
    )
