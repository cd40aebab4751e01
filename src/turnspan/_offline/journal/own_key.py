"""Checking that what a command adds to a signed journal is signed with the journal's own key."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from turnspan._base.errors import UsageError
from turnspan._deliver.journal.layout import Segment
from turnspan._deliver.journal.signing import SigningKey

WORK_ON_A_COPY = "work on a copy from `turnspan export RUN... --to DIR`"


def signers_of(segments: Iterable[Segment]) -> set[str]:
    """Return the public keys that the signed seals name, in hex."""
    signers = set()
    for segment in segments:
        with suppress(OSError):  # whoever reads its records names the file
            if "signature" in (seal := segment.seal() or {}):
                signers.add(str(seal.get("key")))
    return signers


def lacks_own_key(key: SigningKey | None, signers: Collection[str]) -> bool:
    """True if the journal is signed, and not by this key."""
    return bool(signers) and (key is None or key.public_hex not in signers)


def require_own_key(key: SigningKey | None, signers: Collection[str], otherwise: str = "") -> None:
    """Raise `UsageError` if the journal is signed, and not by this key.

    What another key signed would fail against the auditor's public key for good.
    """
    if lacks_own_key(key, signers):
        raise UsageError(
            "this journal is signed, so set TURNSPAN_SIGNING_KEY to the file of the key that signed it"
            + (f", which {key.path} did not" if key else "")
            + (f"; or {otherwise}" if otherwise else "")
        )
