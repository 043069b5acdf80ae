import runpy
import sys
from dataclasses import asdict
from pathlib import Path
from types import ModuleType

import pytest
import synthetic
from driving import SUM, evolve

from evolve.evaluator.formats.built_in import SEEDS
from evolve.evaluator.formats.gpu_mode import EAGER
from evolve.evaluator.protocol import Result, UsageError
from evolve.evaluator.rules import NOTICE
from evolve.export import export
from evolve.run import Run

USES_A_STREAM = "import torch\n\nside = torch.cuda.Stream()\n" + SUM


def confirmed(source, gpu="h100", **settings):
    archive = synthetic.empty(Path("runs/r"), synthetic.replace(synthetic.CARD, gpu=gpu), **settings)
    archive.record(archive.add(source, "seed", ""), "confirm", synthetic.timed(80, True))
    return archive


def on_a_folder(archive, name, gpus, **more):
    """Without `more`, these are the rows that format 1 stores for a folder, listed in a set or not."""
    brief = asdict(synthetic.BRIEF) | {"name": name, "leaderboard": name, "format": "gpu_mode", "gpus": gpus}
    brief["sources"] = {"reference.py": "def ref_kernel(data): ...\n"}
    problem = {"name": name, "format": "gpu_mode", "files": {}, "spec": {"gpus": gpus}} | more
    with archive.store.transaction():
        archive.store.put("brief", brief)
        archive.store.put("problem", problem)


def exported(id=None):
    written = Run("r").export("out.py", id)
    return Path("out.py").read_text(), written.command, "\n".join(written.notes)


def test_the_file_is_what_was_measured_under_one_header():
    confirmed("#!POPCORN leaderboard other\n#!POPCORN gpu L4\n" + SUM)
    output = evolve("export", "-o", "my file.py")
    assert (
        Path("my file.py").read_text()
        == "#!POPCORN leaderboard vectorsum_v2\n#!POPCORN gpu H100\n" + NOTICE + SUM
    )
    assert (
        "popcorn submit 'my file.py' --leaderboard vectorsum_v2 --gpu H100 --mode leaderboard --no-tui"
        in output
    )


@pytest.mark.parametrize(
    ("code", "backend"), [("@triton.jit", "triton"), ("@gluon.jit", "triton"), ("# @triton.jit", "cuda")]
)
def test_a_kernelbench_export_names_its_backend(code, backend):
    archive = synthetic.empty(Path("runs/r"))
    archive.move_to(synthetic.CARD, synthetic.replace(synthetic.BRIEF, format="kernelbench"))
    candidate = archive.add(f"{code}\ndef kernel(): ...\n", "seed", "")
    archive.record(candidate, "confirm", synthetic.timed(80, True))
    assert f"backend={backend}." in exported()[2]


def test_a_gpu_with_no_leaderboard_gets_no_gpu_line():
    confirmed(SUM, "rtx4090")
    output = evolve("export")
    assert (
        "no gpu line" in output and "popcorn" not in output and "gpu" not in Path("submission.py").read_text()
    )


@pytest.mark.parametrize(
    ("extra", "words"),
    [("# upSTREAM\n", "letters"), ("import os\nos.system('pip install x')\n", "kernelguard")],
)
def test_what_the_leaderboard_would_refuse_is_not_written(extra, words):
    confirmed(SUM + extra)
    assert words in evolve("export", status=2) and not Path("submission.py").exists()


def test_without_the_rules_a_refusal_is_only_a_warning():
    confirmed(USES_A_STREAM, submission_rules=False)
    text, command, notes = exported()
    assert text.endswith(USES_A_STREAM) and command is None
    assert "Warning: this file cannot be submitted as it is" in notes and "torch.cuda.Stream()" in notes


def test_without_the_rules_a_file_that_keeps_them_is_a_submission():
    confirmed(SUM + "if __name__ == '__main__': ...\n", submission_rules=False)
    _, command, notes = exported()
    assert command.startswith("popcorn submit") and "as a script, which this run did not try" in notes


def test_a_folder_of_ones_own_has_no_leaderboard():
    on_a_folder(confirmed(USES_A_STREAM), "streamk_gemm", [])
    text, command, notes = exported()
    assert (text, command) == (USES_A_STREAM, None)
    assert "leaderboard" not in notes and "CPU" not in notes
    assert "leaderboard" not in Run("r").ask().prompt


def test_a_listed_problem_keeps_its_leaderboard_and_its_name_for_the_gpu():
    on_a_folder(confirmed(SUM, "b200"), "fp8_quant", ["B200_Nebius"])
    text, command, notes = exported()
    assert text == "#!POPCORN leaderboard fp8_quant\n#!POPCORN gpu B200_Nebius\n" + NOTICE + SUM
    assert "--leaderboard fp8_quant --gpu B200_Nebius " in command and "deadline" not in notes
    assert "The leaderboard refuses" in Run("r").ask().prompt


def test_a_deadline_is_mentioned_once_it_has_passed():
    archive = confirmed(SUM)
    on_a_folder(archive, "trimul", ["H100"], deadline="2999-01-01T00:00:00+00:00")
    assert "deadline" not in exported()[2]
    on_a_folder(archive, "trimul", ["H100"], deadline="2025-11-29T06:59:00+00:00")
    assert "the deadline of trimul passed on 2025-11-29 at 06:59 UTC" in exported()[2]


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (None, "did not run on it. `evolve resume runs/r --iterations 0`"),
        (Result("infra_error", "the judge died"), "did not run on it"),
        (Result("ok", warnings=["compute-sanitizer is not installed"]), "is not installed"),
        (Result("ok", warnings=["compute-sanitizer could not run: no driver"]), "could not run: no driver"),
    ],
)
def test_a_kernel_that_the_sanitizer_has_not_passed_gets_a_warning(result, words):
    archive = confirmed(SUM)
    if result:
        archive.record(archive.leader(), "sanitize", result)
    assert f"not been checked for stray memory accesses: compute-sanitizer {words}" in exported()[2]


def test_the_sanitizer_speaks_only_for_the_kernel_that_it_ran():
    archive = confirmed(SUM)
    archive.record(archive.leader(), "sanitize", Result("ok", checks=5))
    other = archive.add(SUM + "x = 1\n", "seed", "")
    archive.record(other, "confirm", synthetic.timed(90, True))
    assert "sanitizer" not in exported()[2]
    assert f"{other.id} has not been checked" in (notes := exported(other.id)[2]) and "resume" not in notes


def test_a_cpu_kernel_needs_no_sanitizer():
    archive = confirmed(SUM, "cpu")
    archive.move_to(archive.machine, synthetic.replace(synthetic.BRIEF, leaderboard=None))
    assert "sanitizer" not in exported()[2]


@pytest.mark.parametrize("gpus", [[], ["H100"]], ids=["plain", "submission"])
def test_a_reference_seed_imports_alone(gpus, monkeypatch):
    files = {
        "reference.py": "import task\nfrom utils import *\nref_kernel = lambda data: task.K * twice(data)\n",
        "utils.py": "from task import K\n\n\ndef twice(x):\n    return 2 * x + K\n",
        "task.py": "K = len('''a\nb''')\n",
        "eval.py": "raise SystemExit\n",
    }
    on_a_folder(confirmed(EAGER), "mine", gpus, files=files)
    monkeypatch.setitem(sys.modules, "utils", users := ModuleType("utils"))
    _, command, _ = exported()
    assert runpy.run_path("out.py")["custom_kernel"](5) == 39
    assert sys.modules["utils"] is users and bool(command) == bool(gpus)


def test_a_reference_that_the_leaderboard_would_refuse_is_left_out():
    on_a_folder(confirmed(EAGER), "mine", ["H100"], files={"reference.py": "ref_kernel = 1  # Upstream.\n"})
    text, command, notes = exported()
    assert text.endswith(EAGER) and command and "Keep them beside it" in notes


def test_the_launcher_is_inlined_wherever_a_program_leaves():
    archive, path = confirmed((SEEDS / "vectorsum/cuda_atomic.py").read_text()), Path("out.py")
    text, command, _ = exported()
    assert command and "def compile_cuda" in text and "stream" not in text.lower()
    archive.write_best()
    assert text.endswith(Path("runs/r/best.py").read_text())
    archive.move_to(synthetic.CARD, synthetic.replace(synthetic.BRIEF, format="kernelbench"))
    for form in ("plain", "kernelbench"):
        notes = export(archive, archive.leader(), path, form).notes
        assert "CurrentRawStream" in path.read_text() and "from evolve_cuda" not in path.read_text()
        assert "forbids" not in "".join(notes)


def test_a_bad_target_loses_nothing():
    confirmed(SUM)
    for target in ("runs/r/archive.sqlite", "runs", "runs/r/best.py/x.py"):
        assert "-o" in evolve("export", "-o", target, status=2)
    assert "Wrote" in evolve("export")


def test_another_form_can_be_chosen_if_the_kernel_fits_it():
    archive, path = confirmed(SUM), Path("out.py")
    written = export(archive, archive.leader(), path, "plain")
    assert (path.read_text(), written.command) == (SUM, None) and "stray memory" in written.notes[-1]
    path.unlink()
    on_a_folder(archive, "mine", [])
    for form, cause in [
        ("submission", "has no leaderboard"),
        ("kernelbench", "defines no ModelNew"),
        ("output", "Use one of: submission, kernelbench, solution, op, plain"),
    ]:
        with pytest.raises(UsageError, match=cause):
            export(archive, archive.leader(), path, form)
    assert not path.exists()
