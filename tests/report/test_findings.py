"""What a report concludes from a run: its gains, and the effect of each knob."""

from itertools import product

import synthetic

from evolve.evaluator.protocol import Result
from evolve.programs import program
from evolve.report import findings, knobs
from evolve.report.history import History


def test_a_winner_that_failed_later_is_no_gain(tmp_path):
    archive, named = synthetic.small(tmp_path / "run")
    archive.record(named["best"], "sanitize", Result("wrong", "compute-sanitizer: Invalid read"))
    run = History(archive)
    assert [each.candidate for each in run.promotions] == [named["seed"].id, named["tuned"].id]
    assert findings.yields(run)["proposer"]["mock-large"].bests == 0


def test_a_knob_is_not_credited_with_the_effect_of_another(tmp_path):
    archive, source = synthetic.empty(tmp_path / "run"), "A = 1  # knob: 1, 2, 3\nB = 1  # knob: 1, 2, 3\n"
    for a, b in product((1, 2, 3), repeat=2):
        if (a, b) not in ((1, 3), (3, 1)):  # So B's values go with A's, and look as if they mattered.
            candidate = archive.add(program.with_knobs(source, {"A": a, "B": b}), "seed", "")
            synthetic.screen(archive, candidate, 80 * 1.1**a)
    (tuning,) = knobs.tunings(History(archive).ok)
    assert {knob.name: round(knob.effect, 6) for knob in tuning.knobs} == {"A": 0.21, "B": 0}
    assert all(knob.effect is None for knob in knobs.tunings(tuning.trials[:4])[0].knobs)
