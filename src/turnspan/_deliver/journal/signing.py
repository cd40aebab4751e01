"""Ed25519 signatures on seals. `cryptography` is imported only when a key is given."""

import importlib.util
from pathlib import Path

from turnspan._base.errors import UsageError
from turnspan._deliver.journal.layout import Record


def _message(prev: str, time: int) -> bytes:
    return f"turnspan seal {prev} {time}".encode()


def _read_pem(path: Path, what: str) -> bytes:
    if importlib.util.find_spec("cryptography") is None:
        raise UsageError(f"a {what} needs the cryptography package: pip install cryptography")
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the {what} {path}: {error.strerror}") from None


class SigningKey:
    """A private key, read from a PEM file, that signs seals."""

    def __init__(self, path: Path) -> None:
        pem = _read_pem(path, "signing key")
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        try:
            key = load_pem_private_key(pem, password=None)
        except TypeError:
            raise UsageError(f"the signing key {path} has a passphrase; give a key without one") from None
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PrivateKey):
            raise UsageError(
                f"the signing key {path} is not an Ed25519 private key in PEM form. "
                "Make one with: openssl genpkey -algorithm ed25519 -out journal.key"
            )
        self._key, self.path = key, path
        self.public_hex = key.public_key().public_bytes_raw().hex()

    def sign(self, prev: str, time: int) -> Record:
        """Return the fields that a signed seal adds."""
        return {"key": self.public_hex, "signature": self._key.sign(_message(prev, time)).hex()}


class PublicKey:
    """A public key, read from a PEM file, that checks the signatures on seals."""

    def __init__(self, path: Path) -> None:
        pem = _read_pem(path, "public key")
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
        from cryptography.hazmat.primitives.serialization import load_pem_public_key

        try:
            key = load_pem_public_key(pem)
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PublicKey):
            raise UsageError(
                f"{path} is not an Ed25519 public key in PEM form. "
                "Get it from the signing key with: openssl pkey -in journal.key -pubout -out journal.pub"
            )
        self._key = key
        self.hex = key.public_bytes_raw().hex()

    def signed(self, seal: Record) -> bool:
        """True if this key's owner signed the seal."""
        from cryptography.exceptions import InvalidSignature

        try:
            self._key.verify(bytes.fromhex(seal["signature"]), _message(seal["prev"], seal["time"]))
        except (InvalidSignature, KeyError, TypeError, ValueError):
            return False
        return True
