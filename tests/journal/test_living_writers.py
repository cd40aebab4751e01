"""A segment that its writer holds is told from one that a crash left."""

import errno
import os
import shutil
import time
from pathlib import Path

import pytest
from journal.handmade import Story, open_writer
from support import programs

from turnspan._deliver.journal import layout
from turnspan._offline.journal.writers import is_being_written, may_write_again

fcntl = pytest.importorskip("fcntl", reason="this system has no advisory locks")

FORKS_AND_DIES = """
import os, sys
from journal.handmade import Story, open_writer
writer = open_writer(sys.argv[1])
writer.write(Story().entries[0])
writer.flush(30)
ready, tell = os.pipe()
if os.fork() == 0:
    os.close(1), os.close(2), os.write(tell, b"!")
    os.read(int(sys.argv[2]), 1)
else:
    os.read(ready, 1)
os._exit(0)
"""


@pytest.fixture
def writer(folder):
    writer = open_writer(folder)
    yield writer
    writer.close(30)


def write_a_run(writer, folder):
    for entry in Story().turn().end().entries:
        writer.write(entry)
    assert writer.flush(30)
    return layout.list_segments(folder)[-1]


def age(segment):
    os.utime(segment.path, (time.time() - 90_000,) * 2)


def test_a_living_writer_holds_its_own_file_however_old_and_no_copy(writer, folder, tmp_path):
    segment = write_a_run(writer, folder)
    (copy,) = layout.list_segments(shutil.copytree(folder, tmp_path / "gathered"))
    age(segment)
    assert is_being_written(segment) and not is_being_written(copy)
    writer.close(30)
    (closed,) = layout.list_segments(folder)
    assert is_being_written(segment) and not is_being_written(closed) and may_write_again(closed)


def test_it_is_held_until_it_has_its_closed_name(writer, folder, monkeypatch):
    segment, held, rename = write_a_run(writer, folder), [], Path.rename
    monkeypatch.setattr(
        Path, "rename", lambda *paths: (held.append(is_being_written(segment)), rename(*paths))
    )
    writer.close(30)
    assert held == [True]


def test_a_forked_child_does_not_keep_its_dead_parents_segment(folder):
    waiting, release = os.pipe()
    try:
        done = programs.python(
            "-c", FORKS_AND_DIES, folder, str(waiting), cwd=Path(__file__).parents[1], pass_fds=[waiting]
        )
        assert done.returncode == 0, done.stderr
        (segment,) = layout.list_segments(folder)
        assert not segment.closed and not is_being_written(segment) and not may_write_again(segment)
    finally:
        os.close(waiting), os.close(release)


def test_a_writer_that_could_not_lock_is_given_a_day(writer, folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", refuse)
        segment = write_a_run(writer, folder)
    assert is_being_written(segment)
    age(segment)
    assert not is_being_written(segment)
    writer.close(30)
    assert not list(folder.glob("*.unlocked"))


@pytest.mark.parametrize("is_empty", [False, True])
def test_so_is_a_writer_of_format_1_and_one_that_has_yet_to_lock(folder, is_empty):
    (segment,) = layout.list_segments(shutil.copytree(Path(__file__).with_name("fixture_killed"), folder))
    segment.path.write_bytes(b"" if is_empty else segment.path.read_bytes())
    assert is_being_written(segment)
    age(segment)
    assert not is_being_written(segment)


def test_a_writer_whose_file_was_replaced_loses_no_later_run(writer, folder, command):
    segment = write_a_run(writer, folder)
    shutil.copy(segment.path, folder / "copy").replace(segment.path)
    write_a_run(writer, folder)
    assert len(command("runs", "--json").json) == 2 and command("verify").status == 0
