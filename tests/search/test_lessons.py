"""`--learn-from`, on archives with made-up times."""

from dataclasses import replace
from pathlib import Path

import pytest
import synthetic
from in_process import evolve

from evolve import Run, UsageError
from evolve.evaluator.protocol import Result
from evolve.proposers.agent import Study
from evolve.search import lessons
from evolve.settings import Settings


def brief(name, code):
    return replace(synthetic.BRIEF, name=name, format="kernelbench", sources={"reference.py": code})


def earlier(name, described, time_us=50, machine=synthetic.CARD):
    archive = synthetic.empty(Path("old", name))
    archive.move_to(machine, described)
    seed = synthetic.screen(archive, archive.add("SEED = 1\n", "seed", "seed.py"), 100)
    failed = synthetic.answer(archive, seed, "BAD = 1\n", f"Split {name} in two", "", "")
    archive.record(failed, "screen", Result("wrong", "the tail\nis NaN"))
    best = synthetic.answer(archive, seed, f"WINNER_OF = {name!r}\n", f"Fuse {name}", "", "")
    synthetic.confirm(archive, synthetic.screen(archive, best, time_us), time_us)
    return archive


def test_prompts_show_related_winners_in_turn_and_their_failures(archive):
    earlier("norm", brief("a", "nn.LayerNorm(8)\nF.gelu(x)\ntorch.randn(1)"))
    earlier("gelu", brief("b", "F.gelu(x)\nnn.Conv2d(1)\nF.relu(x)\ntorch.randn(1)"))
    earlier("no-gain", brief("c", "F.gelu(x)\nx.exp()\nx.log()\nx.sin()\nx.cos()"), time_us=100)
    earlier("unrelated", brief("d", "def forward(x):\n    return torch.sort(torch.randn(1))"))
    earlier("on-a-cpu", brief("e", "F.layer_norm(x)"), machine=replace(synthetic.CARD, gpu="cpu", uuid="c"))
    ours = brief("new", "def forward(x):\n    return F.gelu(F.layer_norm(torch.randn(1)))")
    learnt = lessons.gather(Path("old"), ours, on_cpu=False)
    assert [(each.run, each.speedup) for each in learnt] == [("norm", 2), ("gelu", 2), ("no-gain", None)]
    lessons.save(archive.store, learnt)
    synthetic.screen(archive, archive.add("X = 1\n", "seed", "x.py"), 90)
    first, second = (Study(archive, Settings(random_seed=0)).ask().prompt for _ in range(2))
    assert "WINNER_OF = 'norm'" in first and "led to it: Fuse norm" in first and "'gelu'" not in first
    assert "WINNER_OF = 'gelu'" in second
    assert "On c, this failed: Split no-gain in two => wrong: the tail is NaN" in first


def test_operations_of_one_kind_are_related_but_less_than_the_same_one():
    codes = "F.log_softmax(x)", "x.log_softmax(0)", "nn.BatchNorm2d(3)", "F.silu(x)", "nn.Conv2d(1)"
    ours, *others = (lessons.operations(brief(f"task{n}", code)) for n, code in enumerate(codes))
    same, same_kind, *rest = lessons.relatedness(ours, others)
    assert same > same_kind > 0 and rest == [0, 0]


def test_the_same_task_on_another_gpu_gives_a_seed_and_a_damaged_run_is_passed_over(caplog):
    earlier("a100", synthetic.BRIEF)
    Path("old/broken").mkdir()
    Path("old/broken/archive.sqlite").write_text("no database" * 100)
    evolve("run", "--task", "vectorsum", "--gpu", "h100", "--queue-only", "--learn-from", "old/")
    Path("old").rename("gone")
    *built_in, last = (run := Run()).candidates
    assert built_in and (last.note, run.source(last.id)) == ("the winner of a100", "WINNER_OF = 'a100'\n")
    assert "Split a100 in two" in run.ask().prompt and "Nothing is learnt from broken" in caplog.text
    assert [each.run for each in lessons.gather(Path("gone/a100"), synthetic.BRIEF, False)] == ["a100"]


def test_a_folder_with_no_run_is_refused_and_nothing_is_made():
    with pytest.raises(UsageError, match="--learn-from finds no run in nowhere"):
        Run.create(task="vectorsum", gpu="h100", queue_only=True, learn_from="nowhere")
    assert not Path("runs").exists()
