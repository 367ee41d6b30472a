"""Reads an uploaded dataset's header in a child process, where a libhdf5 bug can do no harm."""

import subprocess
import sys
from pathlib import Path

from workunits.errors import FormatError
from workunits.formats.dataset import read_info
from workunits.processes import die_with_parent, start_child
from workunits.spec.data import DatasetInfo

_TIMEOUT_SECONDS = 60


def describe_datasets(paths: list[Path]) -> list[DatasetInfo]:
    pipe = subprocess.PIPE
    with start_child("server_stub.worker.describe", *paths, stdout=pipe, stderr=pipe) as child:
        try:
            lines, complaint = child.communicate(timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            raise FormatError("The dataset took too long to read. Submit it again.") from None
    if child.returncode != 0:
        raise FormatError(f"The dataset can't be read. {complaint.decode(errors='replace')[-300:]}")
    return [DatasetInfo.model_validate_json(line) for line in lines.splitlines()]


def main() -> None:
    die_with_parent()
    for path in map(Path, sys.argv[1:]):
        try:
            print(read_info(path).model_dump_json())
        except FormatError as error:
            sys.exit(str(error).replace(str(path), "It"))


if __name__ == "__main__":
    main()
