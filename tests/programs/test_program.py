import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evolve.evaluator.protocol import Kernel, Result, UsageError
from evolve.programs import features, program
from evolve.search.creation import built_in_seeds

SOURCE = 'A: int = 2  # knob: 1, 2, 4\nB = "#"  # knob: "", "a, b"\nC = 1  # knob: some\n'
VALUES = st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.none()


def test_knobs_are_constants_and_their_value_is_a_choice():
    assert program.knobs(SOURCE) == {
        "A": program.Knob(2, (1, 2, 4)),
        "B": program.Knob("#", ("", "a, b", "#")),
    }


@given(st.lists(VALUES | st.text("ab\"'\\µ ", max_size=5), min_size=2, max_size=4, unique=True), st.data())
def test_turning_a_knob_changes_the_program_but_not_its_structure(choices, data):
    source = f"K = {choices[0]!r}  # knob: {', '.join(map(repr, choices))}\nprint(K)\n"
    value = data.draw(st.sampled_from(choices[1:]))
    turned = program.with_knobs(source, {"K": value})
    assert program.settings(turned) == {"K": value}
    assert program.structure(turned) == program.structure(source)
    assert program.fingerprint(turned) != program.fingerprint(source)


def test_comments_and_layout_make_no_new_program_but_new_choices_do():
    assert program.fingerprint("x = (1)  # one\n\n") == program.fingerprint("x=1")
    assert program.fingerprint("x = 1  # knob: 1, 2") != program.fingerprint("x = 1  # knob: 1, 3")
    assert program.fingerprint("x = 1") != program.fingerprint("x = 1.0")


def test_a_fingerprint_is_the_same_in_every_python():
    """A run is filled on one machine and drained on another. 3.11, 3.12 and 3.13 all give this value."""
    source = "class A:\n    def f(self, n=None):\n        return f'{n!r:>4} µ', u'x', [], -1.5\n"
    assert program.fingerprint(source) == "a2a1a5003c8445f0"


def test_the_digests_of_a_program_with_knobs_are_those_in_released_run_folders():
    source = 'A: int = -2  # tile # knob: 1, -2  # why\nµ = "é"\n'
    source += 'B = "#"  # knob: "", "a, b"\nC = 1  # knob: some\n'
    assert (program.fingerprint(source), program.structure(source)) == (
        "266a87d4eb1dd831",
        "020e2f20eb0ac075",
    )


@pytest.mark.parametrize(
    "data",
    [
        b"a\r\nb\r",
        codecs.BOM_UTF8 + b"a\nb\n",
        "a\r\nb\r\n".encode("utf-16"),
        "\ufeffa\nb\n".encode("utf-16-be"),
    ],
    ids=["crlf", "bom", "utf-16", "utf-16-be"],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, data):
    (tmp_path / "f").write_bytes(data)
    assert program.read(tmp_path / "f", "seed") == "a\nb\n"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"a\n\xb5s", "line 2: this is not UTF-8"),
        (b"\xff\xfe\x00\xd8a\x00", "not UTF-8"),
        (b" " * 2_000_001, "over"),
    ],
    ids=["latin", "lone surrogate", "big"],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, data, words):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(UsageError, match=words):
        program.read(tmp_path / "f", "seed")


def test_gluon_counts_as_triton():
    assert features.language("@gluon.jit\ndef kernel(x): ...\n") == "Triton"


def test_each_built_in_seed_has_a_cell_of_its_own():
    seeds = {path.stem: path.read_text() for path in built_in_seeds("vectorsum", "h100")}
    launch = Kernel("k", 30, 0, 0, 128, 1.0)
    cells = {
        name: features.cell(source, Result("ok", kernels=[launch] * (1 + ("two_stage" in name))))
        for name, source in seeds.items()
    }
    assert len(set(cells.values())) == len(seeds), cells
    assert cells["triton_atomic"] == "Triton 1 scalar atomic"


def test_the_grid_tells_how_far_a_model_is_fused_and_what_does_its_products():
    own, library = [Kernel("my_gemm", 30, 0, 0, 128, 1.0)], [("sm90_xmma_gemm_f32", 50.0)]
    unfused = Result("ok", device_times=library + [(f"elementwise_{n}", 1.0) for n in range(7)])
    assert features.cell("", unfused) == "PyTorch 6-20 library independent"
    epilogue = Result("ok", kernels=own, device_times=[*library, ("my_gemm", 5.0)])
    assert features.cell("@triton.jit", epilogue) == "Triton 2 library independent"
    fused = Result("ok", kernels=own, device_times=[("my_gemm", 40.0)])
    assert features.cell("@triton.jit", fused) == "Triton 1 scalar independent"
    assert features.cell("@triton.jit tl.dot(a, b)", fused) == "Triton 1 tensor-core independent"
