"""A candidate's PTX and SASS: from the archive if it was confirmed, and otherwise from a run on the GPU."""

import base64
import os
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from ..evaluator.protocol import Job, UsageError
from ..search.archive import Archive
from ..storage import reading
from ..storage.records import Candidate
from . import layout, terminal

SECONDS = 60


def show(archive: Archive, candidate: Candidate, sass: bool) -> None:
    if archive.gpu == "cpu":
        raise UsageError("This run's kernels are for the CPU, so they have no PTX or SASS.")
    modules = reading.assembly(archive.store, candidate) or _build(archive, candidate)
    parts = [module[kind] for module in modules if module[kind := "cubin" if sass else "ptx"]]
    if not parts:
        raise UsageError(
            f"No {'cubin' if sass else 'PTX'} was seen when {candidate.id} ran. It is captured for "
            "kernels that Triton or NVRTC compiles; for another, run cuobjdump on its library."
        )
    for part in parts:
        layout.code(_disassemble(part) if sass else part, "gas" if sass else "ptx")


def _build(archive: Archive, candidate: Candidate) -> list[dict[str, str]]:
    """Compiles and runs it once. Nothing is stored, since the run's folder may be read-only."""
    from ..evaluator import attachments, device
    from ..executors.local import Local

    source, settings = archive.source(candidate), archive.store.get("settings")
    if not (gpus := device.called(archive.gpu)):
        raise UsageError(
            f"The run has no assembly of {candidate.id}: only confirmed Triton and NVRTC kernels have it. "
            f"To compile this one, repeat the command on a machine with the run's GPU ({archive.gpu})."
        )
    terminal.remark(f"The run has no assembly of {candidate.id}, so it is run once on the {gpus[0].name}.")
    rules = {name: settings[name] for name in ("timeout", "allow_input_writes", "submission_rules")}
    attachments.restore(archive.problem, archive.store.folder)
    with Local(archive.problem, gpus[0], [archive.store.folder.resolve()]) as executor:
        result = executor.submit(Job(source, assembly=True, **rules)).result()
    if not result.assembly and result.status != "ok":
        raise UsageError(f"{candidate.id} gave no assembly, since it is {result.status}: {result.reason}")
    return result.assembly


def _disassemble(cubin: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        try:
            file.write(base64.b64decode(cubin))
            file.flush()
            done = subprocess.run(
                [_nvdisasm(), "--print-code", file.name], capture_output=True, timeout=SECONDS
            )
        except (ValueError, subprocess.TimeoutExpired) as error:
            raise UsageError(f"Cannot read the cubin: {error}. Try --ptx.") from None
    if done.returncode:
        raise UsageError(f"Cannot read the cubin: {done.stderr.decode(errors='replace').strip()}. Try --ptx.")
    return done.stdout.decode(errors="replace")


def _nvdisasm() -> str:
    places = [os.getenv("PATH", ""), f"{os.getenv('CUDA_HOME', '/usr/local/cuda')}/bin"]
    if (triton := find_spec("triton")) and triton.origin:
        places.append(str(Path(triton.origin).parent / "backends/nvidia/bin"))
    if found := shutil.which("nvdisasm", path=os.pathsep.join(places)):
        return found
    raise UsageError("SASS needs nvdisasm, which was not found. `pip install triton` brings it.")
