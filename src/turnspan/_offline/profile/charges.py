"""What each model call of a recorded run was billed for."""

from typing import NamedTuple

from turnspan._model import evidence
from turnspan._model.charges import Charge
from turnspan._model.entries import SpanData
from turnspan._model.recorded import RecordedRun
from turnspan._offline.diff.requests import RequestRebuilder
from turnspan._offline.profile.changes import detail_of


class ChargedCall(NamedTuple):
    """A model call and its bill."""

    turn: int | None
    chat: SpanData
    charge: Charge
    detail: str | None  # of a miss: the first place that changed, as `PLACE: CHANGE`


def charges_of(run: RecordedRun) -> list[ChargedCall]:
    """Return each model call of a run, without those of its nested runs, in order of start."""
    chats: list[tuple[int | None, SpanData]] = [(turn.index, c) for turn in run.turns for c in turn.chats]
    chats += [(None, span) for span in run.loose if span.role == "chat"]
    chats.sort(key=lambda pair: pair[1].start)
    requests = RequestRebuilder(chat for _, chat in chats)
    calls: list[ChargedCall] = []
    previous: SpanData | None = None
    for turn, chat in chats:
        stored = evidence.CHARGE.read(chat)
        charge = Charge([]) if stored is None else Charge.decoded(stored)
        detail = detail_of(charge.miss.cause, previous, chat, requests) if charge.miss and previous else None
        calls.append(ChargedCall(turn, chat, charge, detail))
        if any(share.source != "other" for share in charge.shares):
            previous = chat
    return calls
