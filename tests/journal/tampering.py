"""Ways to tamper with a journal that has erasures.

Each gives the least that must catch it, or None if the journal offers nothing of the kind to change.
"""

import json
import re

from journal.forgery import lines_of, segments, unseal
from journal.history import framed, in_format_1, name_of, unsalted_chain
from journal.independent import ZEROS, sha256

CHAIN, HEADS, KEY = "the chain alone", "the saved heads", "the key"
ERASABLE = {"text", "start", "action", "turn", "end", "evaluation", "score"}


def whole_lines(path):
    return [line for line in lines_of(path) if line.endswith(b"\n")]


def parsed(path):
    return [json.loads(line) for line in whole_lines(path)]


def erasures(folder):
    return [path for path in segments(folder) if parsed(path)[1].get("type") == "erase"]


def listed_by(paths):
    lists = [record for path in paths for record in parsed(path) if record["type"] == "blanks"]
    return {
        (each["segment"], seq)
        for each in lists
        for low, high in each["lines"]
        for seq in range(low, high + 1)
    }


def places(folder, wanted):
    return [(path, record) for path in segments(folder) for record in parsed(path) if wanted(record)]


def put(path, seq, line):
    lines = lines_of(path)
    lines[seq - 1] = line
    path.write_bytes(b"".join(lines))


def blank_of(line):
    record = json.loads(line)
    if record.get("type") not in ERASABLE:
        return line
    if "salt" in record:
        start = line.index(b'"salt"')
        return b'%s"blank":"%s"}\n' % (line[:start], sha256(line[start:-1]).encode())
    return b'%s"seq":%d,"blank":null}\n' % (b"{" if record["type"] == "text" else line[:75], record["seq"])


def list_without_the_key(folder, paths):
    name, lists = f"20300101T000000Z-{'f' * 16}-000000", []
    for path in paths:
        records = parsed(path)
        lines = [[record["seq"]] * 2 for record in records if "blank" in record]
        digest = {"sha256": sha256(path.read_bytes())} if records[0]["format"] == 1 else {}
        lists.append({"type": "blanks", "segment": name_of(path), "lines": lines} | digest)
    records = [
        {
            "type": "header",
            "format": 2,
            "segment": name,
            "time": 1,
            "process": parsed(paths[0])[0]["process"],
        },
        {"type": "erase", "time": 1, "runs": 1, "records": 1},
        *lists,
        {"type": "seal", "format": 2, "time": 1},
    ]
    (folder / f"{name}.jsonl").write_bytes(b"".join(unsalted_chain(records, ZEROS)))


def edit_a_byte(folder, rng):
    path, record = rng.choice(places(folder, bool))
    line = bytearray(lines_of(path)[record["seq"] - 1])
    line[rng.randrange(len(line) - 1)] ^= 1
    put(path, record["seq"], line)
    return CHAIN


def delete_a_line(folder, rng):
    path = rng.choice(segments(folder))
    put(path, rng.randrange(1, len(whole_lines(path))), b"")
    return CHAIN


def swap_two_lines(folder, rng):
    path = rng.choice(segments(folder))
    lines = lines_of(path)
    first, second = rng.sample(range(len(whole_lines(path))), 2)
    lines[first], lines[second] = lines[second], lines[first]
    path.write_bytes(b"".join(lines))
    return CHAIN


def blank_an_unlisted_line(folder, rng):
    listed = listed_by(erasures(folder))
    found = places(folder, lambda record: record.get("type") in ERASABLE)
    if found := [
        (path, record["seq"]) for path, record in found if (name_of(path), record["seq"]) not in listed
    ]:
        path, seq = rng.choice(found)
        put(path, seq, blank_of(lines_of(path)[seq - 1]))
        return CHAIN


def remove_or_unseal_an_erasure(folder, rng):
    blanks = {(name_of(path), record["seq"]) for path, record in places(folder, lambda each: "blank" in each)}
    every = erasures(folder)
    if needed := [path for path in every if blanks - listed_by(set(every) - {path})]:
        opened = unseal(rng.choice(needed), -1)
        if rng.random() < 0.5:
            opened.unlink()
        return CHAIN


def forge_an_erasure(folder, rng):
    """Of all that one writer wrote."""
    if found := places(folder, lambda record: record.get("type") == "turn"):
        writer = rng.choice(found)[0].name.split("-")[1]
        paths = [path for path in segments(folder) if writer in path.name]
        for path in paths:
            path.write_bytes(b"".join(map(blank_of, whole_lines(path))))
        list_without_the_key(folder, paths)
        return KEY


def understate_an_erasure(folder, rng):
    if paths := erasures(folder):
        records = parsed(path := rng.choice(paths))
        records[1]["runs"] -= 1
        path.write_bytes(b"".join(unsalted_chain(records, ZEROS)))
        vouched = places(folder, lambda record: name_of(path) in str(record.get("heads")))
        return CHAIN if any(record["type"] == "checkpoint" for _, record in vouched) else HEADS


def swap_a_digest(folder, rng):
    """The blank gets the hash that goes with it, so that only the next line shows the change."""
    found = places(folder, lambda record: record.get("blank"))
    if found := [(path, record) for path, record in found if record["seq"] < len(whole_lines(path))]:
        path, record = rng.choice(found)
        put(path, record["seq"], framed({"prev": record["prev"], "seq": record["seq"], "blank": sha256("x")}))
        return CHAIN


def change_the_hash_in_an_old_blank(folder, rng):
    if found := places(folder, lambda record: "hash" in record and record.get("blank", "") is None):
        path, record = rng.choice(found)
        put(path, record["seq"], b'{"hash":"%s","seq":%d,"blank":null}\n' % (ZEROS.encode(), record["seq"]))
        return CHAIN


def pass_format_2_off_as_format_1(folder, rng):
    """A blank of format 1 breaks the chain, which would free all before it from the saved head."""
    paths = [path for path in segments(folder) if re.search(rb'"salt":.*\n.*"seal".*\n$', path.read_bytes())]
    if paths:
        path = rng.choice(paths)
        header, *_, last, _ = parsed(path)
        texts = [{"type": "text", "sha256": sha256("forged"), "text": "forged"}] * (last["seq"] - 2)
        blank = b'{"hash":"%s","seq":%d,"blank":null}\n' % (last["hash"].encode(), last["seq"])
        path.write_bytes(
            b"".join([*in_format_1([header, *texts], header["prev"]), blank, lines_of(path)[-1]])
        )
        list_without_the_key(folder, [path])
        return CHAIN


TAMPERINGS = [
    edit_a_byte,
    delete_a_line,
    swap_two_lines,
    blank_an_unlisted_line,
    remove_or_unseal_an_erasure,
    forge_an_erasure,
    understate_an_erasure,
    swap_a_digest,
    change_the_hash_in_an_old_blank,
    pass_format_2_off_as_format_1,
]
