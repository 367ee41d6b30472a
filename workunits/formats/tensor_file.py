"""The gateway to safetensors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from workunits.errors import FormatError
from workunits.formats.header import HEADER_KEY, BodyT, Format


def encode_tensors(
    tensors: Mapping[str, NDArray[Any]], file_format: Format[BodyT], header: BodyT
) -> bytes:
    # One metadata key: several are written in random order, which would change the file's hash.
    metadata = {HEADER_KEY: file_format.encode(header)}
    return safetensors.numpy.save({k: v.copy(order="C") for k, v in tensors.items()}, metadata)


@contextmanager
def open_tensors(
    path: Path, file_format: Format[BodyT]
) -> Iterator[tuple[Callable[[str], NDArray[Any]], BodyT]]:
    """Give a function that reads one tensor by its name, and the file's header."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = file_format.decode((file.metadata() or {}).get(HEADER_KEY), path)
            yield file.get_tensor, header
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is not a sound {file_format.name} file: {error}") from None
