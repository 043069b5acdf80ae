"""The folder of tasks that `evolve profile -o` writes."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..evaluator.formats import layer
from ..evaluator.protocol import UsageError
from ..support.files import explain


@contextlib.contextmanager
def replacing_tasks(folder: Path) -> Iterator[Path]:
    """An empty folder to write into. If all goes well, its tasks replace those of an earlier profile."""
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft = tempfile.TemporaryDirectory(prefix=".", dir=folder.absolute())
    except OSError as error:
        raise UsageError(
            f"Cannot write tasks in {folder}: {explain(error, 'Choose a folder with -o.')}"
        ) from None
    try:
        with draft:
            yield Path(draft.name)
            for old in folder.glob(f"[0-9][0-9]*-*/{layer.FILE}"):
                for file in (*old.parent.glob(f"{'[0-9a-f]' * 24}.bin"), old):
                    file.unlink()
                _remove_if_empty(old.parent)  # The user may keep a kernel of their own there.
            for file in sorted(Path(draft.name).glob("*/*")):
                (folder / file.parent.name).mkdir(exist_ok=True)
                file.replace(folder / file.parent.name / file.name)
    finally:
        if is_new:
            _remove_if_empty(folder)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
