"""Checking that what a command adds to a signed journal is signed with the journal's own key."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from turnspan._base.errors import UsageError
from turnspan._deliver.journal.layout import Segment
from turnspan._deliver.journal.signing import SigningKey

WORK_ON_A_COPY = "work on a copy from `turnspan export RUN... --to DIR`"


def signers_of(segments: Iterable[Segment]) -> Iterator[str]:
    """Yield the public key that each signed seal names, in hex."""
    for segment in segments:
        with suppress(OSError):  # whoever reads its records names the file
            if "signature" in (seal := segment.seal() or {}):
                yield str(seal.get("key"))


def require_own_key(key: SigningKey | None, signers: Collection[str], otherwise: str = "") -> None:
    """Raise `UsageError` if the journal is signed, and not by this key.

    What another key signed would fail against the auditor's public key for good.
    """
    if signers and not (key and key.public_hex in signers):
        raise UsageError(
            "this journal is signed, so set TURNSPAN_SIGNING_KEY to the file of the key that signed it"
            + (f", which {key.path} did not" if key else "")
            + (f"; or {otherwise}" if otherwise else "")
        )
