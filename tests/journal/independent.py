"""A verifier that follows docs/journal-format.md step by step and uses no turnspan code.

Usage: python independent.py JOURNAL [PUBLIC_KEY_PEM ...]
"""

import hashlib
import json
import re
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

FILE_NAME = re.compile(r"(\d{8}T\d{6}Z-[0-9a-f]{16}-\d{6,})(\.open)?\.jsonl")
ZEROS = "0" * 64
FRAME = rb'(\{"hash":"[0-9a-f]{64}","prev":"[0-9a-f]{64}","seq":\d+,)'
SALTED = re.compile(FRAME + rb'("salt":.*)', re.DOTALL)
BLANK = re.compile(FRAME + rb'"blank":"[0-9a-f]{64}"\}')
OLD_BLANK = re.compile(rb'\{("hash":"[0-9a-f]{64}",)?"seq":\d+,"blank":null\}')
LOOSE_TEXT = re.compile(rb'\{"seq":\d+,"type":"text",')


class Invalid(Exception):
    pass


class Spelling(str):
    """A number with a fraction or an exponent, as the record spells it."""


def require(condition, step, where):
    if not condition:
        raise Invalid(f"step {step} fails at {where}")


def sha256(data):
    return hashlib.sha256(data if isinstance(data, bytes) else data.encode()).hexdigest()


def place(name):
    _, writer, number = name.split("-")
    return writer, int(number)


def references(value):
    if isinstance(value, dict):
        yield from (value[key] for key in ("$text", "$json") if key in value)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from references(item)


def canonical(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{canonical(key)}:{canonical(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(canonical, value)) + "]"
    if isinstance(value, Spelling) or not isinstance(value, str):
        return str(value).lower()
    short = {'"': '\\"', "\\": "\\\\", "\b": "\\b", "\t": "\\t", "\n": "\\n", "\f": "\\f", "\r": "\\r"}
    return '"' + re.sub(r'["\\\0-\x1f]', lambda m: short.get(m[0], f"\\u{ord(m[0]):04x}"), value) + '"'


def turn_hash(span, texts):
    covered = {name: value for name, value in span["attributes"].items() if name != "react.chain.hash"}
    for name, value in span.get("content", {}).items():
        covered[name] = sha256(value if isinstance(value, str) else texts[value["$text"]])
    return sha256(canonical(covered))


def is_sealed(records):
    return bool(records) and records[-1]["type"] == "seal"


def parse(line, where):
    try:
        return json.loads(line.decode(), parse_float=Spelling)
    except ValueError:
        require(False, 2, where)


def read_line(line, where):
    """The record, with the type `blank` for a blank, and the formats that allow such a line."""
    if OLD_BLANK.fullmatch(line):
        return parse(line, where) | {"type": "blank"}, {1}
    if LOOSE_TEXT.match(line):
        return parse(line, where) | {"hash": None, "prev": None}, {1}
    salted = SALTED.fullmatch(line)
    hashed = salted[1] + b'"blank":"%s"}' % sha256(salted[2]).encode() if salted else line
    require(hashed[:75] == b'{"hash":"%s",' % sha256(hashed[75:]).encode(), 2, where)
    record = parse(line, where)
    if BLANK.fullmatch(line):
        return record | {"type": "blank"}, {2}
    require("type" in record and "prev" in record, 2, where)
    return record, {2} if salted or (record["seq"] > 1 and "format" in record) else {1, 2}


def read_segment(path, name, closed):
    *lines, torn = path.read_bytes().split(b"\n")
    records, texts = [], {}
    for number, line in enumerate(lines, 1):
        where = f"{path.name}:{number}"
        record, formats = read_line(line, where)
        require(record["seq"] == number, 2, where)
        if number == 1:
            require(record["type"] == "header" and record["segment"] == name, 3, where)
            require(record["format"] in (1, 2), 3, where)
        elif record.get("prev") and records[-1].get("hash"):
            require(record["prev"] == records[-1]["hash"], 2, where)
        require((records[0] if records else record)["format"] in formats, 3, where)
        if record["type"] == "text":
            require("text" in record and sha256(record["text"]) == record.get("sha256"), 4, where)
            texts[record["sha256"]] = record["text"]
        for span in record.get("spans", ()):  # of a start, an action, a turn or an end
            needed = references([span.get("content"), span.get("evidence")])
            require(all(digest in texts for digest in needed), 4, where)
            if span["role"] == "turn":
                require(turn_hash(span, texts) == span["attributes"]["react.chain.hash"], 5, where)
        require(not is_sealed(records), 6, where)
        records.append(record)
    require(not torn or not (closed or is_sealed(records)), 1, path.name)
    require(is_sealed(records) or not closed, 6, path.name)
    return records


def check_runs(records, is_proof, where):
    links, heads = {}, {}
    for record in records:
        if record["type"] == "loss":
            links = {run: its for run, its in links.items() if run in heads}
        elif record["type"] == "start":
            links[record["run"]] = {}
        elif record["type"] in ("turn", "end") and record["run"] in links:
            attributes = record["spans"][0]["attributes"]
            if record["type"] == "turn":
                links[record["run"]][attributes["react.chain.prev"]] = attributes["react.chain.hash"]
            else:
                heads[record["run"]] = attributes.get("react.chain.hash", sha256(record["run"]))
    for run in links if is_proof else heads:
        link = sha256(run)
        while link in links[run]:
            link = links[run].pop(link)
        require(link == heads.get(run, link) and not links[run], 9, where)


def check_writer(chain, pruned, is_proof, writer):
    numbers = sorted(chain)
    first = numbers[0]
    require(numbers == list(range(first, first + len(numbers))), 7, writer)
    for number in numbers[1:]:
        before, records = chain[number - 1], chain[number]
        require(is_sealed(before) and (not records or records[0]["prev"] == before[-1]["hash"]), 7, writer)
    if chain[first]:
        prev = chain[first][0]["prev"]
        if first == 0:
            require(prev == ZEROS, 8, writer)
        else:
            require(max(pruned, default=-1) >= first - 1, 8, writer)
            require(pruned.get(first - 1, prev) in (prev, ZEROS), 8, writer)
    if is_proof or is_sealed(chain[numbers[-1]]):
        check_runs([record for number in numbers for record in chain[number]], is_proof, writer)


def check_blanks(path, records, listings):
    """Steps 12 and 13. Gives the records as step 9 takes them."""
    listed, erased = set(), set()
    for listing in listings:
        for first, last in listing["lines"]:
            numbers = range(first, min(last, len(records)) + 1)
            listed.update(numbers)
            erased.update(numbers if listing["by"] == "erase" else ())
    require(all(record["seq"] in listed for record in records if record["type"] == "blank"), 12, path.name)
    if not all(record.get("prev") for record in records):
        require(sha256(path.read_bytes()) in [listing.get("sha256") for listing in listings], 13, path.name)
    return [record for record in records if record["type"] != "start" or record["seq"] not in erased]


def check_signature(records, pems, where):
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    require(is_sealed(records) and "signature" in records[-1], 11, where)
    seal = records[-1]
    message = f"turnspan seal {seal['prev']} {seal['time']}".encode("ascii")
    for pem in pems:
        with suppress(InvalidSignature):
            return load_pem_public_key(pem).verify(bytes.fromhex(seal["signature"]), message)
    require(False, 11, where)


def verify(folder, *public_keys, heads=(), allow_open=False):
    """The number of records. Raises Invalid at the first step that fails."""
    segments, paths, listings, kinds = {}, {}, defaultdict(list), set()
    for path in Path(folder).iterdir():
        match = FILE_NAME.fullmatch(path.name)
        if match and not (match[2] and path.with_name(f"{match[1]}.jsonl").exists()):
            segments[match[1]] = read_segment(path, match[1], closed=not match[2])
            paths[match[1]] = path
    for records in filter(is_sealed, segments.values()):
        kinds.add(records[1]["type"])
        for record in records if records[1]["type"] in ("erase", "proof") else ():
            if record["type"] == "blanks":
                listings[record["segment"]].append(record | {"by": records[1]["type"]})
    writers, pruned, vouched = defaultdict(dict), defaultdict(dict), []
    for name, records in segments.items():
        writer, number = place(name)
        require(number not in writers[writer], 7, name)
        writers[writer][number] = check_blanks(paths[name], records, listings[name])
        for record in records:
            if record["type"] == "checkpoint":
                vouched += record["heads"]
            for head in record["heads"] if record["type"] == "prune" and is_sealed(records) else ():
                its_writer, its_number = place(head["segment"])
                pruned[its_writer][its_number] = head["hash"]
        if public_keys and (is_sealed(records) or not allow_open):
            check_signature(records, [Path(key).read_bytes() for key in public_keys], name)
    for writer, chain in writers.items():
        check_writer(chain, pruned[writer], "proof" in kinds, writer)
    for head in vouched:
        writer, number = place(head["segment"])
        gone = number <= max(pruned[writer], default=-1) and all(n > number for n in writers.get(writer, ()))
        held = any(record.get("hash") == head["hash"] for record in segments.get(head["segment"], ()))
        held = held and (head.get("format") != 2 or segments[head["segment"]][0]["format"] == 2)
        require(gone or held, 10, head["segment"])
    chained = {record["hash"] for records in segments.values() for record in records if record.get("prev")}
    require(chained.issuperset(heads), 14, folder)
    return sum(map(len, segments.values()))


def has_losses(folder):
    """Step 15, for a journal that passes the others."""
    for path in Path(folder).iterdir():
        if match := FILE_NAME.fullmatch(path.name):
            records = read_segment(path, match[1], closed=not match[2])
            was_sealed = is_sealed(records) or path.with_name(f"{match[1]}.jsonl").exists()
            if any(record["type"] == "loss" for record in records):
                return True
            if not was_sealed and path.with_name(f"{match[1]}.stalled").exists():
                return True
    return False


if __name__ == "__main__":
    try:
        count = verify(*sys.argv[1:])
        require(not has_losses(sys.argv[1]), 15, sys.argv[1])
        print(f"{count} records are intact")
    except Invalid as error:
        sys.exit(str(error))
