from pathlib import Path

import pytest

from evolve.evaluator import reasons, rules

SEEDS = [p for p in sorted(Path(__file__).parents[2].glob("seeds/vectorsum/*.py")) if "cpu" not in p.stem]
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


def test_a_card_with_no_leaderboard_gets_no_gpu_line():
    assert "gpu" not in rules.with_header(SUM, "vectorsum_v2", "rtx4090")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (SUM + "# UpStReAm\n", "reword: # UpStReAm"),
        (SUM + "#" + "é" * 500_000, "1,000,000 at most"),
        (SUM + "# \ud800", "not UTF-8"),
        ("import cupy\n" + SUM, "no cupy"),
        (REPLAY, "kernelguard"),
    ],
    ids=["stream", "size", "encoding", "cupy", "kernelguard"],
)
def test_what_the_server_refuses_is_explained(source, words):
    assert words in rules.violation(source)


@pytest.mark.parametrize("seed", SEEDS, ids=lambda path: path.stem)
def test_the_server_would_take_each_seed(seed):
    assert rules.violation(rules.with_header(seed.read_text(), "vectorsum_v2", "h100")) is None


def test_code_for_another_card_is_told_so():
    assert "names sm_100, and this card is sm_90" in reasons.architecture_hint("-arch=sm_100", "sm_90")
    assert not reasons.architecture_hint("-arch=sm_90a -arch=sm_100", "sm_90")
    assert not reasons.architecture_hint("-arch=sm_100", "x86_64")


def test_a_long_build_log_keeps_its_first_error():
    log = "RuntimeError: building\n" + "note: included from here\n" * 500 + "/a/b/cuda.cu(3): error: no `y`\n"
    assert reasons.shorten(log) == "RuntimeError: building\ncuda.cu(3): error: no `y`"
