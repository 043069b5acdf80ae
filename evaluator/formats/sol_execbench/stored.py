"""The inputs that workloads keep in safetensors files. They become one attachment of the problem."""

import io
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from ... import attachments
from ...protocol import UsageError
from .definition import DTYPES, Definition, Operand
from .documents import fault
from .workloads import Source, Workload

MAX_BYTES = 2 << 30
MAX_HEADER = 16 << 20
VARIABLES = ("FLASHINFER_TRACE_DIR", "FIB_DATASET_PATH")  # Where the two projects look for the data.
LFS_POINTER = b"version "


class Entry(msgspec.Struct):
    dtype: str = ""
    shape: list[int] = []
    data_offsets: tuple[int, int] = (0, 0)


def attach(definition: Definition, workloads: list[Workload], path: Path) -> list[str]:
    """`path` has the workloads. Each stored input gets its `offset`. Returns the attachment's digest."""
    wanted = [
        (workload, name, source)
        for workload in sorted(workloads, key=lambda each: each.line)
        for name, source in workload.inputs.items()
        if source.type == "safetensors"
    ]
    files = {str(source.path): _locate(str(source.path), path) for _, _, source in wanted}
    content, offsets = io.BytesIO(), dict[tuple[Path, int, int], int]()
    for workload, name, source in wanted:
        where, key = f"{path}, line {workload.line}", f"inputs.{name}"
        if not (file := files[str(source.path)]):
            missing = sum(each is None for each in files.values())
            cause = f"the data file {source.path} is missing ({missing} of {len(files)} are)"
            remedy = f"Download the data set, and set {VARIABLES[0]} to its folder. Or keep other workloads."
            raise fault(where, key, cause, remedy)
        try:
            with file.open("rb") as opened:
                start, size = _span(opened, source, definition.inputs[name], workload)
                if (file, start, size) not in offsets:
                    if content.tell() + size > MAX_BYTES:
                        raise UsageError(f"{path} has over 2 GiB of stored inputs. Keep fewer workloads.")
                    offsets[file, start, size] = content.tell()
                    opened.seek(start)
                    content.write(opened.read(size))
        except OSError as error:
            raise fault(where, key, f"{file} cannot be read: {error.strerror}", "Check the file.") from None
        except ValueError as error:
            raise fault(where, key, f"{file} {error}", "Fix the file, or the workload.") from None
        source.offset, source.path = offsets[file, start, size], Path(str(source.path)).name
    return [attachments.put(content.getvalue())] if wanted else []


def _locate(given: str, workloads: Path) -> Path | None:
    return next((each.resolve() for each in _places(Path(given), workloads) if os.path.isfile(each)), None)  # noqa: PTH113 - Path's raises for a long name


def _places(given: Path, workloads: Path) -> Iterator[Path]:
    """A path may start with the folders that lead to the data set, which a variable then stands for."""
    yield from (folder / given for folder in (*workloads.absolute().parents, Path.cwd()))
    for root in filter(None, map(os.getenv, VARIABLES)):
        folder = Path(os.path.expanduser(root))  # noqa: PTH111 - Path's own raises for an unknown user
        yield from (folder.joinpath(*given.parts[start:]) for start in range(min(len(given.parts), 16)))


def _span(file: BinaryIO, source: Source, operand: Operand, workload: Workload) -> tuple[int, int]:
    """Where the tensor starts, and its bytes. The file is a header's length, that JSON, and the data."""
    if (prefix := file.read(8)) == LFS_POINTER:
        raise ValueError("is only a Git LFS pointer, which `git lfs pull` replaces with the data")
    length = int.from_bytes(prefix, "little")
    try:
        header = msgspec.json.decode(file.read(min(length, MAX_HEADER)), type=dict[str, msgspec.Raw])
        if source.tensor_key not in header:
            raise ValueError(f"has no tensor {source.tensor_key!r}")
        entry = msgspec.json.decode(header[source.tensor_key], type=Entry)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("is not a safetensors file") from None
    (dtype, itemsize), shape = DTYPES[operand.dtype], operand.shape_at(workload.axes)
    size = math.prod(shape) * itemsize
    if dtype == "F4" and shape:  # The file counts each number of a pair.
        shape[-1] *= 2
    if (entry.dtype, entry.shape) != (dtype, shape):
        raise ValueError(
            f"holds {entry.dtype[:20]}{entry.shape[:9]}, and the definition asks for {dtype}{shape}"
        )
    start, end = (8 + length + offset for offset in entry.data_offsets)
    if start < 8 + length or end - start != size or end > os.fstat(file.fileno()).st_size:
        raise ValueError("is cut short, or damaged")
    return start, size
