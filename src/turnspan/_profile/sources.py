"""Splitting each model call's tokens and cost among their sources, from the usage that providers report.

What a request adds comes to its input, less the last call's input and the reply that is sent back. Where
several sources share that, or it does not hold, sizes decide, and the shares are marked as estimates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from turnspan._model.charges import PaidRates, Share, Source
from turnspan._model.records import Usage
from turnspan._profile.pieces import LABEL_BYTES, Piece, Sent

_Key = tuple[Source, str | None]
_HEAD = 2  # the tool definitions and the instructions come before the messages
_USUAL_TOKENS_PER_BYTE = 0.28
_PRIOR_BYTES = 200  # how much text a source must show before its own ratio outweighs the general one
_FRAME_BYTES = 24  # stands for the tokens that a provider puts round each piece
_UNSEEN_BYTES = 10**9  # the doubt about a history that only the server has
_MISSING = Piece("other", None, 1000)
_USUAL_ERROR = 0.3  # of an estimate by size


@dataclass(slots=True, eq=False)
class _Held:
    """A piece of the context, and its tokens."""

    key: _Key
    size: int
    tokens: int = 0
    reasoning: int = 0  # the part of `tokens` that the provider may drop later
    is_estimate: bool = True


def unplaced(usage: Usage, cost: float | None) -> list[Share]:
    """The shares of a call that is no step of the loop."""
    tokens = (usage.input or 0) + (usage.output or 0)
    return [Share("other", None, tokens, cost, False)] if tokens or cost else []


class Ledger:
    """One run's context, by source. It must be given every call of the loop in order, failed ones too."""

    def __init__(self) -> None:
        self.resent: int | None = None  # the latest input, less the conversation's new messages
        self._messages: list[list[_Held]] = [[], []]
        self._head_sizes = (0, 0)
        self._totals: dict[_Key, int] = {}
        self._estimated: set[_Key] = set()
        self._surplus = 0  # tokens that are held here and were not billed, as when a server trims a history
        self._fits: dict[_Key | None, tuple[int, int]] = {}  # tokens and bytes so far; None is for them all
        self._reply: _Held | None = None  # the last call's, until a request sends it back
        self._reasoners: list[_Held] = []
        self._reasoning = 0  # their sum
        # Since the last call that had usage:
        self._fresh: list[_Held] = []
        self._guessed: dict[_Held, int] = {}  # each with the number of bytes that are in doubt
        self._undecided: tuple[_Held, int, bool] | None = None  # a reply, its reasoning, and if that was sent
        self._is_blurred = False  # the change in input has a part that is not known exactly

    def charge(self, sent: Sent, usage: Usage, rates: PaidRates | None) -> list[Share]:
        """Take the loop's next call. Its shares add up to its tokens and its cost."""
        self._take(sent)
        shares = []
        if usage.input:
            has_extra = sent.ran_hosted_tools or bool(usage.details and usage.details.passes)
            shares = self._split_input(usage, rates, self._settle(usage.input, has_extra=has_extra))
            added = sum([held.tokens for held in self._fresh if held.key[0] not in ("system", "tools")])
            self.resent, self._fresh = max(usage.input - added, 0), []
        if usage.output:
            cost = rates and round(usage.output * rates.output, 12)
            shares.append(Share("output", None, usage.output, cost, bool(rates and rates.is_estimate)))
            self._keep_reply(sent, usage.output, usage.reasoning)
        if rates and rates.fees:
            shares.append(Share("other", None, 0, rates.fees, False))
        return shares

    def _keep_reply(self, sent: Sent, output: int, reasoning: int | None) -> None:
        size = sent.reply_size
        if is_guessed := reasoning is None and sent.reply_has_reasoning:
            reasoning = max(output - self._guess(("assistant", None), size or 0), 0)
        reasoning = min(reasoning or 0, output)
        self._reply = _Held(("assistant", None), -1 if size is None else size, output, reasoning, is_guessed)

    def _take(self, sent: Sent) -> None:
        """Change the context as the request did, with a guess at the tokens of all that is new."""
        messages, head_sizes, new = self._messages, (sent.tools, sent.instructions), list(sent.new)
        known, earlier = len(messages) - _HEAD, len(self._fresh)
        reply, self._reply = self._reply, None
        if head_sizes != self._head_sizes:
            for at, piece in enumerate(
                (Piece("tools", None, sent.tools), Piece("system", None, sent.instructions))
            ):
                if piece.size != self._head_sizes[at]:
                    self._replace(at, [piece] if piece.size else [])
            self._head_sizes = head_sizes
        if sent.is_chained and not known:
            messages.append([unseen := _Held(("other", None), 0)])
            self._guessed[unseen] = _UNSEEN_BYTES
        elif sent.is_chained and reply is not None:
            new.insert(0, [Piece("assistant", None, max(reply.size, 0))])
        if sent.carried is not None and sent.carried != [[0, 0, known]]:
            new = self._rearrange(sent, new)
        self._messages += map(self._hold, new)
        if reply is not None:
            self._take_reply(reply, self._fresh[earlier:], has_reasoning=sent.has_reasoning)

    def _take_reply(self, reply: _Held, fresh: list[_Held], *, has_reasoning: bool) -> None:
        """If the last reply has come back whole, its tokens are known and need no guess."""
        echo = [held for held in fresh if held.key == reply.key]
        difference = abs(sum([held.size for held in echo]) - reply.size)
        if not echo or (reply.size >= 0 and difference > LABEL_BYTES + reply.size // 20):
            return
        for held in echo:
            del self._guessed[held]
            held.is_estimate = reply.is_estimate
            self._add(held, (reply.tokens - reply.reasoning if held is echo[0] else 0) - held.tokens)
        if reply.reasoning:
            self._undecided = (echo[0], reply.reasoning, has_reasoning)

    def _rearrange(self, sent: Sent, new: list[Sequence[Piece]]) -> list[Sequence[Piece]]:
        """Apply a change to earlier messages. Returns the new ones that come after them all."""
        messages, carried = self._messages, sent.carried or ()
        known, count = len(messages) - _HEAD, len(new) + sum([length for _, _, length in carried])
        if count >= known and all(at == earlier and at + length <= known for at, earlier, length in carried):
            position = 0
            for at, _, length in (*carried, (known, known, 0)):
                for changed in range(_HEAD + position, _HEAD + at):
                    if sent.has_grown:
                        self._grow(changed, new.pop(0), sent.kept)
                    else:
                        self._replace(changed, new.pop(0))
                position = at + length
            return new
        before, self._messages = messages[_HEAD:], messages[:_HEAD]
        self._undecided, self._is_blurred = None, True
        unsent = set(range(known)).difference(*[range(first, first + n) for _, first, n in carried])
        self._forget([held for at in unsent for held in before[at]], before)
        taken: set[int] = set()
        for at, earlier, length in carried:
            gap = at + _HEAD - len(self._messages)
            self._messages += map(self._hold, new[:gap])
            del new[:gap]
            stretch = before[earlier : earlier + length]
            positions = range(earlier, earlier + len(stretch))
            for twice in taken.intersection(positions):
                stretch[twice - earlier] = list(map(self._copy, before[twice]))
            taken.update(positions)
            self._messages += stretch
            # A request that a guard refused is never seen here, so some messages may be missing.
            self._messages += map(self._hold, [[_MISSING]] * (length - len(stretch)))
        return new

    def _forget(self, pieces: list[_Held], among: list[list[_Held]]) -> None:
        """Drop pieces. A source is exact again once the last of its estimated pieces has gone."""
        self._drop(pieces)
        for key in {held.key for held in pieces if held.is_estimate or not self._totals[held.key]}:
            rest = chain.from_iterable(chain(self._messages, among))
            if not any(held.key == key and held.is_estimate and held.tokens for held in rest):
                self._estimated.discard(key)

    def _copy(self, held: _Held) -> _Held:
        """Count a piece that is sent a second time."""
        self._add(copy := replace(held, tokens=0), held.tokens)
        self._reasoners += [copy] if copy.reasoning else []
        self._reasoning += copy.reasoning
        return copy

    def _hold(self, pieces: Sequence[Piece]) -> list[_Held]:
        message = []
        for source, tool, size in pieces:
            message.append(held := _Held((source, tool), size))
            self._add(held, self._guess(held.key, size))
            self._guessed[held] = size + _FRAME_BYTES
        self._fresh += message
        return message

    def _replace(self, at: int, pieces: Sequence[Piece]) -> None:
        """Put another message in one's place. An edited piece keeps its tokens for each byte."""
        old = self._messages[at]
        # A text loop's result is known for one only when it first comes.
        if len(old) == len(pieces) and all(
            held.key == piece[:2] or (held.key[0], piece.source) == ("observation", "user")
            for held, piece in zip(old, pieces, strict=True)
        ):
            for held, piece in zip(old, pieces, strict=True):
                self._resize(held, piece.size)
        else:
            self._drop(old)
            self._messages[at] = self._hold(pieces)

    def _grow(self, at: int, pieces: Sequence[Piece], kept: int | None) -> None:
        """Add to a prompt. If it has lost text, that is taken to be its oldest steps."""
        old = self._messages[at]
        if kept is not None and old:
            lost = sum([held.size for held in old]) - kept
            while len(old) > 1 and lost > max(old[1].size // 2, LABEL_BYTES):
                lost -= old[1].size
                self._drop([old.pop(1)])
            if abs(lost) > LABEL_BYTES:
                self._resize(old[0], max(old[0].size - lost, 0))
        old += self._hold(pieces)

    def _resize(self, held: _Held, size: int) -> None:
        growth = size - held.size
        self._add(held, round((held.tokens - held.reasoning) * growth / (held.size + _FRAME_BYTES)))
        held.size, self._is_blurred = size, True
        self._guessed[held] = self._guessed.get(held, 0) + min(abs(growth), size)

    def _drop(self, pieces: list[_Held]) -> None:
        for held in pieces:
            self._add(held, -held.tokens)
            self._reasoning -= held.reasoning
            self._guessed.pop(held, None)
            held.reasoning, self._undecided, self._is_blurred = 0, None, True

    def _add(self, held: _Held, tokens: int) -> None:
        held.tokens += tokens
        self._totals[held.key] = self._totals.get(held.key, 0) + tokens

    def _guess(self, key: _Key, size: int) -> int:
        """The tokens in a piece, going by the earlier ones of its source, and else by all of the run's."""
        ratio = _USUAL_TOKENS_PER_BYTE
        for tokens, seen in (self._fits.get(None, (0, 0)), self._fits.get(key, (0, 0))):
            ratio = (tokens + ratio * _PRIOR_BYTES) / (seen + _PRIOR_BYTES)
        return max(round((size + _FRAME_BYTES) * ratio), 1)

    def _settle(self, billed: int, *, has_extra: bool) -> int:
        """Correct the guesses so that the context comes to the billed input. Returns the tokens left over."""
        if self._is_blurred:
            self._surplus = 0
        error = billed + self._surplus - sum(self._totals.values())
        if self._undecided or self._reasoning:
            error -= self._settle_reasoning(error)
        guessed, self._guessed = self._guessed, {}
        corrections = dict(zip(guessed, _apportion(error, list(guessed.values())), strict=True))
        can_absorb = any(guessed.values()) and not (has_extra and error > 0)
        fits = can_absorb and all(held.tokens + more >= 0 for held, more in corrections.items())
        is_clear = fits and not self._is_blurred
        is_exact = is_clear and len({held.key for held in guessed}) == 1
        for held, doubt in guessed.items():
            self._add(held, corrections[held] if fits else 0)
            # Of several results from one tool, only the sum is known.
            held.is_estimate = not is_exact or len(guessed) > 1
            if not is_exact:
                self._estimated.add(held.key)
            if is_clear and doubt != _UNSEEN_BYTES:
                for key in (None, held.key) if is_exact else (None,):
                    tokens, seen = self._fits.get(key, (0, 0))
                    self._fits[key] = (tokens + held.tokens, seen + doubt)
        excess = sum(self._totals.values()) - billed
        self._surplus, self._is_blurred = max(excess, 0), excess < 0
        return max(-excess, 0)

    def _settle_reasoning(self, error: int) -> int:
        """Decide whether reasoning was billed again as input. Returns the tokens that this adds.

        It usually is if it is sent back, until the user speaks. The usage overrules that where it is clear.
        """
        (reply, latest, is_sent), self._undecided = self._undecided or (None, 0, False), None
        has_user = any(held.key[0] == "user" for held in self._guessed)
        usual = -self._reasoning if has_user else latest if is_sent else 0
        guess = sum([held.tokens for held in self._guessed])
        # Dense text looks like reasoning that was not seen to be sent, but has no more tokens than bytes.
        may_be_billed = is_sent or guess + error > sum(self._guessed.values())
        nearest = min((0, latest * may_be_billed, -self._reasoning), key=lambda change: abs(error - change))
        noise = _USUAL_ERROR * guess + _FRAME_BYTES
        change = nearest if abs(error - usual) > max(noise, 2 * abs(error - nearest)) else usual
        if change or usual or is_sent or (reply and reply.is_estimate):
            self._is_blurred = True
            self._estimated.add(("assistant", None))
        if change > 0 and reply is not None:
            self._add(reply, change)
            reply.reasoning, reply.is_estimate = change, True
            self._reasoners.append(reply)
        elif change < 0:
            for held in self._reasoners:
                self._add(held, -held.reasoning)
                held.reasoning = 0
            self._reasoners = []
        self._reasoning += change
        return change

    def _split_input(self, usage: Usage, rates: PaidRates | None, extra: int) -> list[Share]:
        """Price the context in its order: what was read from the cache, what was written, and the rest."""
        uncached, read, written, _ = usage.by_rate()
        totals, whole = self._totals, sum(self._totals.values())
        placed = uncached + read + written - extra
        scale = placed / whole if whole else 1.0
        full, read_rate, write_rate = rates[:3] if rates else (0.0, 0.0, 0.0)
        costs = {key: tokens * scale * full for key, tokens in totals.items()}
        extra_cost = extra * full
        # Each discount, or premium, holds from the start of the context up to its own end.
        for end, difference in ((read, read_rate - write_rate), (read + written, write_rate - full)):
            if end and difference:
                extra_cost += max(end - placed, 0) * difference
                for key, tokens in self._before(end / scale if scale else 0, whole).items():
                    costs[key] += tokens * scale * difference
        is_rough = placed != whole or bool(rates and rates.is_estimate)
        counts = totals.values() if placed == whole else _apportion(placed, list(totals.values()))
        shares = [
            Share(*key, tokens, rates and round(costs[key], 12), is_rough or key in self._estimated)
            for key, tokens in zip(totals, counts, strict=True)
            if totals[key]
        ]
        return (
            [*shares, Share("other", None, extra, rates and round(extra_cost, 12), True)] if extra else shares
        )

    def _before(self, end: float, whole: int) -> dict[_Key, float]:
        """The tokens of each source among the first `end`. It counts from whichever side is nearer."""
        is_forward = end < whole / 2
        found: dict[_Key, float] = dict.fromkeys(self._totals, 0) if is_forward else dict(self._totals)
        left = end if is_forward else whole - end
        for held in chain.from_iterable(
            self._messages if is_forward else map(reversed, reversed(self._messages))
        ):
            if left <= 0:
                break
            found[held.key] += min(held.tokens, left) * (1 if is_forward else -1)
            left -= held.tokens
        return found


def _apportion(amount: int, weights: list[int]) -> list[int]:
    """Whole numbers in proportion to the weights, which add up to `amount` unless every weight is 0."""
    whole, parts = sum(weights), []
    for weight in weights:
        parts.append(part := amount * weight // whole if weight else 0)
        amount, whole = amount - part, whole - weight
    return parts
