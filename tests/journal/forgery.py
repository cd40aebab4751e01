"""Changing segments as someone who knows the format would."""

import hashlib
import json

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from journal import independent


def segments(directory):
    return sorted(directory.glob("*.jsonl"))


def lines_of(path):
    return path.read_bytes().splitlines(keepends=True)


def records_of(path):
    return [json.loads(line) for line in lines_of(path)]


def line_for(record):
    fields = {key: value for key, value in record.items() if key != "hash"}
    hashed = _members(blank_of(fields) if "salt" in fields else fields)
    return b'{"hash":"%s",%s\n' % (hashlib.sha256(hashed).hexdigest().encode(), _members(fields))


def _members(fields):
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))[1:].encode()


def blank_of(record):
    body = {key: value for key, value in record.items() if key not in ("hash", "prev", "seq")}
    return {"prev": record["prev"], "seq": record["seq"], "blank": hashlib.sha256(_members(body)).hexdigest()}


def rechain(path, records):
    """Write records with fresh numbers and hashes, so that the file's own chain holds."""
    prev, lines = records[0]["prev"], []
    for seq, record in enumerate(records, 1):
        lines.append(line_for(record | {"prev": prev, "seq": seq}))
        prev = json.loads(lines[-1])["hash"]
    path.write_bytes(b"".join(lines))


def relink(records):
    """Mend the own chain of the one run in `records`."""
    texts = {record["sha256"]: record["text"] for record in records if record["type"] == "text"}
    link = None
    for record in records:
        if record["type"] in ("turn", "end"):
            span = record["spans"][0]
            if record["type"] == "turn":
                span["attributes"]["react.chain.prev"] = link or independent.sha256(record["run"])
                link = independent.turn_hash(span, texts)
            span["attributes"]["react.chain.hash"] = link
    return records


def turn_record(records, index):
    turns = (record for record in records if record["type"] == "turn")
    return next(turn for turn in turns if turn["spans"][0]["attributes"]["react.turn.index"] == index)


def unseal(path, keep):
    """Keep the first lines under the name of an open segment, as a crash would."""
    opened = path.with_name(path.name.replace(".jsonl", ".open.jsonl"))
    opened.write_bytes(b"".join(lines_of(path)[:keep]))
    path.unlink()
    return opened


def make_keys(folder, name="journal"):
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    private, public = folder / f"{name}.key", folder / f"{name}.pub"
    private.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    public.write_bytes(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    return private, public
