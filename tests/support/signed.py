"""A signed journal in the working directory, for a program in another process."""

from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from support import programs


def environment():
    key = Ed25519PrivateKey.generate()
    Path("key.pem").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    Path("key.pub").write_bytes(
        key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    return {"TURNSPAN_JOURNAL": ".turnspan", "TURNSPAN_SIGNING_KEY": "key.pem"}


def assert_verifies():
    assert list(Path(".turnspan").glob("*.jsonl"))
    done = programs.turnspan("verify", "--public-key", "key.pub")
    assert done.returncode == 0, done.stdout + done.stderr
