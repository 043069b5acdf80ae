from pathlib import Path

import pytest
import synthetic
from driving import SUM, evolve


def confirmed(source, gpu="h100"):
    archive = synthetic.empty(Path("runs/r"), synthetic.replace(synthetic.CARD, gpu=gpu))
    archive.record(archive.add(source, "seed", ""), "confirm", synthetic.timed(80, True))


def test_the_file_is_what_was_measured_under_one_header():
    confirmed("#!POPCORN leaderboard other\n#!POPCORN gpu L4\n" + SUM)
    output = evolve("export", "-o", "my file.py")
    assert Path("my file.py").read_text() == "#!POPCORN leaderboard vectorsum_v2\n#!POPCORN gpu H100\n" + SUM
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
    assert f"backend={backend}." in evolve("export")


def test_a_card_with_no_leaderboard_gets_no_gpu_line():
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


@pytest.mark.parametrize("target", ["runs/r/archive.sqlite", "runs", "runs/r/best.py/x.py"])
def test_a_bad_target_loses_nothing(target):
    confirmed(SUM)
    assert "-o" in evolve("export", "-o", target, status=2)
    assert "Wrote" in evolve("export")
