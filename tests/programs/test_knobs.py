"""Knobs as people and models write them, and what they are told of those that cannot be read."""

import logging

import pytest
from synthetic import screen

from evolve import Run
from evolve.evaluator.judge import reasons
from evolve.evaluator.worker import inductor
from evolve.programs import features, program
from evolve.proposers.tuner.proposer import Tuner
from evolve.settings import Settings
from evolve.storage.records import Candidate

ENTRY = "def custom_kernel(data):\n    return data[0].sum()\n"


@pytest.mark.parametrize(
    "source",
    [
        "N = 64  # knob: 64 128 256",
        "N = 64  # knob: 64 | 128 | 256  # In bytes, or so.",
        "N = 64  # knob: [64, 128, 256]",
        "N = 64  # knob: {64, 128, 256}",
        "N = 64  # knob: (64 128 256)",
        "N = 64  # Knob: 64, 128, 256,",
        "N=64#knobs = 64,128,256",
        "N = 64  # knob 64, 128, 256",
        "N = 64  # The tile. KNOB: 64, 128, 256",
        "N = 1 << 6  # knob: 1 << 6, 2**7, 4 * 64",
        "N: tl.constexpr = (\r\n    64\r\n)  # knob: 64, 128, 256\r\n",
        "def f():\n\tN = 64  # knob: 64, 128, 256",
        "class A:\n    N: int = 64  # knob: 64, 128, 256",
        "def __init__(self):\n    self.N = 64  # knob: 64, 128, 256",
        "\f\nif '℘' != ℘: N = 64  # knob: 64, 128, 256",
    ],
)
def test_a_near_miss_with_one_meaning_is_read_and_can_be_turned(source):
    assert program.knobs(source) == {"N": program.Knob(64, (64, 128, 256))}
    assert not program.knob_warnings(source)
    turned = program.with_knobs(source, {"N": 256})
    assert program.settings(turned) == {"N": 256}
    assert program.structure(turned) == program.structure(source)


def test_spaces_part_negative_numbers_and_strings_too():
    knobs = program.knobs('A = 1  # knob: 1 -1\nB = "a"  # knob: "a" "b, c"')
    assert [knob.choices for knob in knobs.values()] == [(1, -1), ("a", "b, c")]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ('CUDA = """N = 1 # knob: 1, 2\n"""', "inside a string"),
        ('CUDA = """#define N 1  // knob: 1, 2\n"""', "inside a string"),
        ("# knob: 1, 2\nN = 1", "one assignment"),
        ("f(warps=4,  # knob: 4, 8\n)", "one assignment"),
        ("A = 1; B = 2  # knob: 1, 2", "one assignment"),
        ("A, B = 1, 2  # knob: 1, 2", "one assignment"),
        ("N = 1  # knob: 1, 2\nN = 2  # knob: 1, 2", "2 knobs are named N"),
        ("N = M  # knob: 1, 2", "value"),
        ("N = 9**9**9**9  # knob: 1, 2", "value"),
        *[
            (f"N = 1  # knob: {choices}", "choices cannot be read")
            for choices in ("some", "64-256", "64/128", "1, ..., 8", "1,000 2,000", "1e999", "1 << 9**99")
        ],
        pytest.param("N = 1  # knob: " + "1, " * 40_000, "List fewer", id="too many choices"),
        ("N = 1  # knob: 1, 2\n" + "a\n" * program.MAX_TOKENS, "Shorten it"),
    ],
    ids=lambda text: text[:30],
)
def test_any_other_is_warned_of_with_its_line(lines, words):
    source = "import torch\n\n" + lines
    assert not program.knobs(source)
    warning = program.knob_warnings(source)[0]
    assert warning.startswith("line 3: ") and words in warning


def test_a_knob_without_choices_is_warned_of():
    assert "no choices" in program.knob_warnings("N = 1  # knob")[0]


@pytest.mark.parametrize("source", ["# Knobs:\nN = 1", "N = 1  # knobs are below", "N = 1  # knob: 1, 2\n("])
def test_prose_and_a_program_that_does_not_parse_give_no_knob_and_no_warning(source):
    assert not program.knobs(source) and not program.knob_warnings(source)


def test_a_user_is_warned_of_a_seed_and_of_a_reply_and_the_next_prompt_says_it_too(tmp_path, caplog):
    (tmp_path / "mine.py").write_text("N = 1  # knob: some\n" + ENTRY)
    run = Run.create(queue_only=True, task="vectorsum", gpu="cpu", seed_file=["mine.py"])
    ticket = run.ask()
    assert "Not tuned, line 1: the choices cannot be read" in ticket.prompt
    child = run.tell(ticket.id, "```\n" + "# knob: 1, 2\n" * 50 + ENTRY + "```", evaluate=False)
    said = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert said[0].startswith("mine.py, line 1: ") and said[1].startswith(f"{child.id}, line 1: ")
    assert len(said) == 7 and "45 more" in said[-1]


def test_a_models_faults_stay_out_of_the_terminal(archive, caplog):
    with caplog.at_level(logging.DEBUG, "evolve"):
        archive.add("N = 1  # knob: some\n", "llm", "")
    assert [record.levelno for record in caplog.records] == [logging.DEBUG]


@pytest.mark.parametrize(
    ("source", "stored", "untried", "settings"),
    [
        ("A = 1  # knob: 1, 2\nB = 1  # knob: 1 2\n", '{"A": 1}', 1, 4),
        ("B = 1  # knob: 1 2\n", "{}", 0, 2),
        ('"""\nA = 1  # knob: 1, 2\n"""\n', '{"A": 1}', 1, 1),
    ],
)
def test_an_older_run_whose_knobs_now_read_differently_is_tuned(archive, source, stored, untried, settings):
    screen(archive, archive.add(source, "seed", ""), 80)
    with archive.store.transaction():
        archive.store.execute("UPDATE candidates SET knobs_json = ?, fingerprint = 'old'", stored)
        archive.store.execute("UPDATE structures SET untried = ?", untried)
    archive.prepare_search()
    tuner = Tuner(archive, Settings(random_seed=0))
    while tuner.propose():
        pass
    candidates = archive.store.select(Candidate)
    assert len({candidate.knobs_json for candidate in candidates}) == len(candidates) == settings


@pytest.mark.parametrize(
    ("before", "unit", "after"),
    [
        ("X =", " ", "1"),
        ("X =", " ", "$"),
        ("", "a\n", ""),
        ("", "'\\", ""),
        ('f"', "{a}", '"'),
        ("", "(", ""),
    ],
)
def test_two_megabytes_that_would_take_minutes_to_parse_or_match_hold_no_knob(before, unit, after):
    source = before + unit * (2_000_000 // len(unit)) + after
    assert not program.knobs(source) and not features.techniques(source)
    assert program.fingerprint(source) == program.structure(source)


def test_a_flood_from_a_compiler_is_cut_down():
    """A pattern that starts again at each repetition would take hours here."""
    assert reasons.shorten("/a" * 500_000 + " /b/cuda.cu") == "/a" * 150
    assert reasons.shorten("at /a/b/cuda.cu(3)") == "at cuda.cu(3)"
    assert len(reasons.architecture_hint(" ".join(f"sm_{n}" for n in range(100, 9999)), "sm_90")) < 200
    unclosed = "@triton_heuristics.a(\nclass Runner:\n" * 50_000
    assert inductor.abridge(unclosed) == unclosed
