"""What a segment's header says about the process that wrote it."""

import functools
import os
import re
import sys
from collections.abc import Collection, Mapping

from turnspan._base.version import VERSION
from turnspan._deliver.journal.layout import Record
from turnspan._model.entries import AttributeValue

_METADATA_FOLDER = re.compile(r"([^-]+)-([^-]+)(?:-.*)?\.(?:dist|egg)-info")
# A command line may hold a customer's question, and a header can be neither erased nor hidden in a proof.
_COMMAND_LINE = ("process.command_args", "process.command_line")


@functools.cache
def _dependencies() -> dict[str, str]:
    # The folder names hold the versions. importlib.metadata would parse a file for each one, which in a
    # large environment holds back the first turns and the exit of a short script by seconds.
    versions: dict[str, str] = {}
    for folder in list(sys.path):
        try:
            file_names = os.listdir(folder or ".")
        except OSError:
            continue
        for match in filter(None, map(_METADATA_FOLDER.fullmatch, file_names)):
            versions.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return dict(sorted(versions.items()))


def describe_process(resource: Mapping[str, AttributeValue], content: Collection[str]) -> Record:
    return {
        "turnspan": VERSION,
        "python": sys.version.split()[0],
        "dependencies": _dependencies(),
        "content": sorted(content),
        "resource": {name: value for name, value in resource.items() if name not in _COMMAND_LINE},
    }
