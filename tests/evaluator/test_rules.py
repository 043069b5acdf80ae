import pytest

from evolve.evaluator import rules
from evolve.evaluator.judge import reasons
from evolve.evaluator.protocol import UsageError

SUM = "def custom_kernel(data):\n    return data[0].sum()\n"
HEADER = "#!POPCORN leaderboard vectorsum_v2\n#!POPCORN gpu H100\n"
REPLAY = """cache = {}
def custom_kernel(data):
    key = data[0].data_ptr()
    if key in cache:
        return cache[key]
    cache[key] = data[0].sum()
    return cache[key]
"""


@pytest.mark.parametrize("old", ["", HEADER, "#!POPCORN gpu B200\n", "#!POPCORN gpu L4\r\n"])
def test_each_directive_appears_once(old):
    assert rules.with_header(f"# mine\n{old}{SUM}", "vectorsum_v2", "h100") == f"{HEADER}# mine\n{SUM}"


def test_a_gpu_with_no_leaderboard_gets_no_gpu_line():
    assert "gpu" not in rules.with_header(SUM, "vectorsum_v2", "rtx4090")


@pytest.mark.parametrize(
    ("gpu", "gpus", "name"),
    [
        ("b200", ["B200_Nebius"], "B200_Nebius"),
        ("b200", ["NVIDIA"], "NVIDIA"),
        ("b200", ["NVIDIA", "B200"], "B200"),
        ("t4", ["H100", "T4"], "T4"),
        ("t4", [], None),
        ("h100", ["NVIDIA", "B200_Nebius"], None),
        ("l4", ["L40S"], None),
    ],
)
def test_a_gpu_is_named_as_its_problem_lists_it(gpu, gpus, name):
    assert rules.listed_gpu(gpu, gpus) == name


@pytest.mark.parametrize(
    ("source", "kept"),
    [
        ("#!POPCORN gpu L4\rx = 1\n", "x = 1\n"),
        ("#!POPCORN gpu L4\u2028still_a_comment()\nx = 1\n", "x = 1\n"),
        ('x = """\n#!POPCORN gpu L4\n"""', 'x = """\n#!POPCORN gpu L4\n"""'),
    ],
)
def test_the_header_changes_no_code(source, kept):
    assert rules.with_header(source, "vectorsum_v2", "h100") == HEADER + kept


def test_the_header_itself_breaks_no_rule():
    assert rules.with_header(SUM, "StreamK", "h100") == "#!POPCORN gpu H100\n" + SUM


def test_kernelguard_is_stopped_on_a_text_that_it_cannot_finish(monkeypatch):
    monkeypatch.setattr(rules, "KERNELGUARD_SECONDS", 1)
    assert "does not finish reading it in 1 s" in rules.violation(SUM + "cache" * 190_000 + " = 1\n")


def test_a_broken_kernelguard_is_not_held_against_the_program(tmp_path, monkeypatch):
    (tmp_path / "kernelguard.py").write_text("raise ImportError('half installed')\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(UsageError, match="kernelguard did not run: ImportError: half installed"):
        rules.violation(SUM)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (SUM + "# UpStReAm\n", "reword: # UpStReAm"),
        (SUM + "#" + "é" * 500_000, "1,000,000 at most"),
        (SUM + "# \ud800 upstream", "reword"),
        ("import cupy\n" + SUM, "no cupy"),
        (REPLAY, "flags it"),
        (SUM + "x = " + "1 + " * 20_000 + "1", "cannot read it: RecursionError"),
    ],
    ids=["stream", "size", "encoding", "cupy", "kernelguard", "nesting"],
)
def test_what_the_server_refuses_is_explained(source, words):
    assert words in rules.violation(source)


def test_code_for_another_card_is_told_so():
    assert "names sm_100, and this GPU is sm_90" in reasons.architecture_hint("-arch=sm_100", "sm_90")
    assert not reasons.architecture_hint("-arch=sm_90a -arch=sm_100", "sm_90")
    assert not reasons.architecture_hint("-arch=sm_100", "x86_64")


def test_a_long_build_log_keeps_its_first_error():
    log = "RuntimeError: building\n" + "note: included from here\n" * 500 + "/a/b/cuda.cu(3): error: no `y`\n"
    assert reasons.shorten(log) == "RuntimeError: building\ncuda.cu(3): error: no `y`"
