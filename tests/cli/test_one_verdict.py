"""Every output gives the same verdict, and `torch.compile`'s time beside it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import synthetic
from driving import SLOW, SUM, saved
from in_process import evolve, shown

from evolve.storage import other_baselines

ON_CPU = "--task", "vectorsum", "--gpu", "cpu"


def outputs(folder, id):
    evolve("report", folder)
    return {
        "list": evolve("list", "--runs-dir", folder.parent),
        "show": evolve("show", folder),
        "one": evolve("show", folder, "--id", id),
        "export": evolve("export", folder),
        "report": Path("report.html").read_text().split("<script")[0],
    }


@pytest.mark.parametrize(("verdict", "is_gain"), [("faster", True), ("too_close", False)])
def test_a_speed_up_is_printed_only_with_the_verdict_faster(archive, verdict, is_gain):
    best = synthetic.confirm(archive, archive.add("N = 1", "seed", "a.py"), 70, verdict=verdict)
    folder = archive.store.folder
    for name, text in outputs(folder, best.id).items():
        assert ("1.429" in text) == is_gain, name
    (listed,) = json.loads(evolve("list", "--json", "--runs-dir", folder.parent))
    assert listed["verdict"] == shown(folder)["verdict"] == verdict


@pytest.mark.parametrize(("time_us", "verdict"), [(90, "faster"), (99.8, "too_close"), (110, "slower")])
def test_a_confirmation_that_stored_no_verdict_gets_one(archive, time_us, verdict):
    seed = synthetic.screen(archive, archive.add("N = 1", "seed", "a.py"), time_us)
    assert shown(archive.store.folder)["verdict"] is None
    synthetic.confirm(archive, seed, time_us)
    assert shown(archive.store.folder)["verdict"] == verdict


def test_other_baselines_are_scaled_to_the_baseline_beside_the_best(archive):
    best = synthetic.confirm(archive, archive.add("N = 1", "seed", "a.py"), 70)
    measured = synthetic.timed(140, baseline_us=200.0, compiled_us=122.0, tf32_us=46.0)
    with archive.store.transaction():
        other_baselines.save(archive.store, archive.store.get("machine"), measured)
    texts = outputs(archive.store.folder, best.id)
    for name in ("list", "show", "report"):
        assert "61.00 µs" in texts[name] and "TF32" in texts[name] and "23.00 µs" in texts[name], name
    assert shown(archive.store.folder)["compiled_us"] == pytest.approx(61)


def test_a_timed_torch_compile_seed_gives_its_time(archive):
    synthetic.screen(archive, archive.add("N = 2", "seed", "torch.compile"), 80)
    synthetic.confirm(archive, archive.add("N = 1", "seed", "a.py"), 70)
    assert shown(archive.store.folder)["compiled_us"] == pytest.approx(80)


@pytest.mark.parametrize(("compiled_kernels_us", "is_said"), [(21.0, True), (47.0, False)])
def test_a_gain_over_torch_compile_that_is_mostly_its_launch_says_what_the_kernels_gain(
    archive, compiled_kernels_us, is_said
):
    kernels = [("first", 1.0), ("second", compiled_kernels_us - 1)]
    seed = archive.add("N = 2", "seed", "torch.compile")
    archive.record(seed, "screen", synthetic.timed(60, device_times=kernels))
    best = synthetic.confirm(archive, archive.add("N = 1", "seed", "a.py"), 25, device_times=[("ours", 20.0)])
    texts = outputs(archive.store.folder, best.id)
    for name in ("show", "export", "report"):
        assert ("kernels alone" in texts[name]) == is_said, name
        assert ("1.05x torch.compile (20.0 µs against 21.0)" in texts[name]) == is_said, name


@pytest.mark.parametrize("busy", ["confirmation", "later command"])
def test_times_from_different_loads_are_compared_through_the_baseline(archive, busy):
    first, later = (3, 1) if busy == "confirmation" else (1, 3)
    synthetic.confirm(archive, archive.add("N = 1", "seed", "a.py"), 50 * first, baseline_us=100.0 * first)
    judge = replace(synthetic.CARD, baseline_us=100.0 * later)
    other = archive.add("N = 2", "agent", "")
    archive.record(other, "screen", synthetic.timed(55 * later, baseline_us=judge.baseline_us, machine=judge))
    assert "+10.00%" in evolve("show", archive.store.folder)


def test_fail_if_slower(warm):
    slow = saved("slow.py", SLOW)
    output = evolve("check", slow, *ON_CPU, "--fail-if", "slower", status=1)
    assert "slower than torch.sum" in output
    slower = saved("slower.py", SLOW.replace("0.02", "0.03"))
    against = "--against", slower, "--fail-if", "slower", "--json"
    document = json.loads(evolve("check", slow, *ON_CPU, *against))
    assert (document["verdict"], document["compiled_us"]) == ("slower", None)


def test_run_json_prints_only_the_document_of_show():
    options = "--queue-only", "--seed-file", saved("a.py", SUM), "--json"
    assert json.loads(evolve("run", *ON_CPU, *options)) == shown()
