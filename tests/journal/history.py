"""A journal with a random history, and a model of what it should hold."""

import hashlib
import json
import os
import shutil
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from cryptography.hazmat.primitives.serialization import load_pem_private_key
from journal.forgery import lines_of, make_keys, records_of, segments, unseal
from journal.handmade import Story, open_writer
from journal.independent import ZEROS, sha256

from turnspan._model import names
from turnspan._model.scores import LateScore

SHARED = ["ok", "Returns are free for thirty days. " * 7, "订单已发货"]


def name_of(path):
    return path.name.split(".")[0]


def framed(record):
    body = json.dumps(record, ensure_ascii=False, separators=(",", ":"))[1:].encode()
    return b'{"hash":"%s",%s\n' % (hashlib.sha256(body).hexdigest().encode(), body)


def unsalted_chain(records, prev, key=None):
    """The lines of these records in format 1's framing. With a private key, the seal is signed anew."""
    lines = []
    for seq, record in enumerate(records, 1):
        fields = {name: record[name] for name in record if name not in ("hash", "prev", "seq", "salt")}
        if key and record["type"] == "seal":
            message = f"turnspan seal {prev} {record['time']}".encode()
            fields["signature"] = load_pem_private_key(key.read_bytes(), None).sign(message).hex()
        lines.append(framed({"prev": prev, "seq": seq} | fields))
        prev = json.loads(lines[-1])["hash"]
    return lines


def in_format_1(records, prev, key=None):
    plain = [{name: record[name] for name in record if name != "format"} for record in records]
    return unsalted_chain([records[0] | {"format": 1}, *plain[1:]], prev, key)


@dataclass(eq=False)
class Run:
    story: Story
    parent: "Run | None"
    labels: dict  # the options of `erase` that select it
    secrets: set  # its own words and ids, and every hash from which they can be guessed
    said: list = field(default_factory=list)  # each turn's thought and observation
    places: set = field(default_factory=set)  # the segments that hold its spans
    scores: list = field(default_factory=list)  # each late score's segment and value
    erased: bool = False


class Writer:
    """Writes into a folder of its own, from which each sealed segment is put in the journal."""

    def __init__(self, folder, version, key):
        self.folder, self.version, self.key, self.head = folder, version, key, ZEROS
        self.sink = open_writer(folder, signing_key=key)

    def write(self, entries, journal):
        for entry in entries:
            self.sink.write(entry)
        self.sink.close(30)
        (path,) = segments(self.folder)
        if self.version == 1:
            path.write_bytes(b"".join(in_format_1(records_of(path), self.head, self.key)))
        self.head = records_of(path)[-1]["hash"]
        return path.rename(journal / path.name)


class History:
    """Each public method is one honest step, taken on the journal and on the model."""

    def __init__(self, root, rng, cli, versions):
        self.root, self.rng, self.cli = root, rng, cli
        self.folder = root / "journal"
        self.folder.mkdir()
        self.key, self.public_key = make_keys(root)
        self.runs, self.times = [], []
        self.heads = {}  # hash -> the segment that holds it
        self.old_copies = {}  # path -> what it held before each erasure that changed it
        self.restored = set()  # the paths that hold lines which an erasure lists
        self.writers = [self._writer(version) for version in versions]

    @property
    def present(self):
        return set(map(name_of, segments(self.folder)))

    @property
    def kept(self):
        present = self.present
        return [run for run in self.runs if not run.erased and run.places & present]

    @property
    def whole(self):
        present = self.present
        return [run for run in self.kept if run.places <= present]

    @property
    def saved_heads(self):
        present = self.present
        return [head for head, name in self.heads.items() if name in present]

    def with_nested(self, runs):
        return runs + [run for run in self.kept if any(run.parent is parent for parent in runs)]

    def _token(self, kind):
        return f"{kind}-{self.rng.getrandbits(40):010x}"

    def _writer(self, version):
        return Writer(self.root / self._token("writer"), version, self.key)

    def _run(self, parent=None):
        rng, labels = self.rng, {}
        story = Story(run_id=f"{rng.getrandbits(128):032x}")
        if parent:
            story.common[names.RUN_PARENT_ID] = parent.story.id
        else:
            known = [run.labels for run in self.kept if run.labels]
            labels = {"--user": self._token("user"), "--conversation": self._token("conversation")}
            if known and rng.random() < 0.5:
                earlier = rng.choice(known)
                labels = rng.choice([earlier, labels | {"--user": earlier["--user"]}])
            story.common |= {names.USER_ID: labels["--user"], names.CONVERSATION_ID: labels["--conversation"]}
        story.root.attributes |= story.common
        run = Run(story, parent, labels, {story.id, sha256(story.id)})
        for _ in range(rng.randint(1, 3)):
            own = self._token("pin")
            texts = [own, own + " and so on" * 25, *SHARED]
            thought, observation = rng.choice(texts), rng.choice(texts)
            story.turn(observation, thought=thought)
            run.said.append((thought, observation))
            run.secrets |= {own, *map(sha256, texts[:2])}
        story.end()
        return run

    def write(self):
        """Interleaved runs and a late score, over a few segments. The writer may then die."""
        rng = self.rng
        writer = rng.choice(self.writers)
        runs = [self._run() for _ in range(rng.randint(1, 3))]
        runs += [self._run(runs[0])] if rng.random() < 0.5 else []
        queues, entries = [list(run.story.entries) for run in runs], []
        while queues := [queue for queue in queues if queue]:
            entries.append(rng.choice(queues).pop(0))
        if self.whole:
            entries.append(
                LateScore(rng.choice(self.whole).story.id, "helpful", rng.random(), time.time_ns())
            )
        cuts = sorted(rng.sample(range(1, len(entries)), rng.randrange(3)))
        self.runs += runs
        for first, last in zip([0, *cuts], [*cuts, len(entries)], strict=True):
            path = writer.write(entries[first:last], self.folder)
            self._learn(path, runs, writer.version)
        if rng.random() < 0.25:
            del self.heads[writer.head]
            torn = lines_of(path)[-2][: rng.choice([0, 9999])].rstrip(b"}\n")
            path = unseal(path, -1)
            path.write_bytes(path.read_bytes() + torn)
            self.writers[self.writers.index(writer)] = self._writer(writer.version)

    def _note_seal(self, path):
        seal = records_of(path)[-1]
        self.heads[seal["hash"]] = name_of(path)
        self.times.append(seal["time"])

    def _learn(self, path, runs, version):
        records = records_of(path)
        self._note_seal(path)
        if (last := records[-2])["type"] == "score":
            scored = next(run for run in self.runs if run.story.id == last["run"])
            scored.scores.append((name_of(path), last["value"]))
        for run in runs:
            is_guessable = False
            for record in records:
                if record.get("run") == run.story.id:
                    run.places.add(name_of(path))
                # With no salt, each hash in a row of texts follows from the texts so far.
                is_guessable = record["type"] == "text" and (is_guessable or record["sha256"] in run.secrets)
                if is_guessable and version == 1:
                    run.secrets.add(record["hash"])

    def checkpoint(self):
        before = self.present
        head = json.loads(self.cli(self.folder, "verify", "--checkpoint", "--json"))["head"]
        (self.heads[head],) = self.present - before

    def prune(self):
        moment = datetime.fromtimestamp(self.rng.choice(self.times) / 1e9, UTC)
        self.cli(self.folder, "prune", "--before", moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ"))
        self.restored = {path for path in self.restored if path.exists()}

    def erase(self):
        """Gives the files that got new blanks, oldest first."""
        outermost = [run for run in self.whole if run.labels]
        if not outermost:
            return []
        chosen = self.rng.choice(outermost)
        option = self.rng.choice([None, *chosen.labels])
        words = [option, chosen.labels[option]] if option else [chosen.story.id]
        matched = [run for run in self.kept if run.labels.get(option) == words[-1]] if option else [chosen]
        chosen.secrets.add(words[-1])
        before = {path: path.read_bytes() for path in segments(self.folder)}
        for path in self.folder.glob("*.open.jsonl"):
            os.utime(path, (0, 0))  # in format 1, only its age shows that the writer is dead
        self.cli(self.folder, "erase", *words)
        for run in self.with_nested(matched):
            run.erased = True
        self.restored = set()
        changed = [path for path in before if not before[path].startswith(path.read_bytes())]
        for path in changed:
            self.old_copies.setdefault(path, []).append(before[path])
        for path in set(segments(self.folder)) - set(before):
            self._note_seal(path)
        return changed

    def erase_in_part(self):
        """Leave the segments as a kill after the erasure's record would."""
        changed = self.erase()
        for path in changed[self.rng.randrange(len(changed)) :] if changed else ():
            path.write_bytes(self.old_copies[path][-1])
            self.restored.add(path)

    def restore_an_old_copy(self):
        if paths := [path for path in self.old_copies if path.exists()]:
            path = self.rng.choice(paths)
            path.write_bytes(self.rng.choice(self.old_copies[path]))
            self.restored.add(path)

    def copy(self):
        target = self.root / self._token("copy")
        target.mkdir()
        for path in segments(self.folder):
            shutil.copy2(path, target)
        return target
