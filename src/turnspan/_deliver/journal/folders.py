"""Walking the trees of folders that a journal was gathered into."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

Folders = Path | Sequence[Path]


def as_list(folders: Folders) -> list[Path]:
    """Return each folder once, in the order given."""
    by_place: dict[str, Path] = {}
    for folder in [folders] if isinstance(folders, Path) else folders:
        by_place.setdefault(os.path.realpath(folder), folder)
    return list(by_place.values())


def walk(folders: Folders, unreadable: list[str]) -> Iterator[tuple[Path, list[str]]]:
    """Yield these folders and all below them, each once, with the names of its files.

    A sentence is added to `unreadable` for each that cannot be listed.
    """
    due, seen = as_list(folders)[::-1], set()
    while due:
        folder = due.pop()
        if (place := os.path.realpath(folder)) in seen:
            continue  # a link can lead back up the tree
        seen.add(place)
        try:
            # Twice, because a listing can miss a file that is renamed while it is made.
            is_folder = {
                entry.name: _is_folder(entry) for _ in range(2) for entry in list(os.scandir(folder))
            }
        except FileNotFoundError:
            continue
        except OSError as error:
            unreadable.append(f"cannot read the journal in {folder}: {error.strerror}")
            continue
        # The top of a mounted volume has a lost+found that only root may read.
        below = [name for name in is_folder if is_folder[name] and name != "lost+found"]
        due += [folder / name for name in sorted(below, reverse=True)]
        yield folder, [name for name in is_folder if not is_folder[name]]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
