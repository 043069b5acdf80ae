"""What a model is asked, and what becomes of its reply."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
from driving import SUM, fenced
from synthetic import BRIEF, CARD, timed

from evolve.evaluator.protocol import Result, UsageError
from evolve.proposers import prompting
from evolve.proposers.agent import Spending, Study, spending
from evolve.proposers.llm import bandit
from evolve.proposers.llm.client import Reply
from evolve.search.creation import built_in_seeds
from evolve.settings import Settings

REJECTED = {"status": "rejected", "reason": "writes into its input"}


@pytest.fixture
def study(archive):
    archive.record(archive.add(SUM, "seed", "sum.py"), "screen", timed(90))
    return Study(archive, Settings(random_seed=0, hint="Mind {{ 7 * 7 }} things."))


def answer(study, source, result, idea="an idea"):
    candidate = study.tell(study.ask().id, fenced(source, idea))
    study.archive.record(candidate, "screen", result)
    return candidate


def test_a_prompt_has_the_task_the_gpu_the_parent_and_the_hint_as_text(study):
    seed = study.archive.candidate(study.archive.population.elites()[0].best)
    study.archive.record(seed, "profile", Result("ok", counters={"sum_tiles: L2 hit rate": "3"}))
    prompt = study.ask().prompt
    for fact in ("Sum a vector.", '"stream"', "132 SMs", "50 MiB", "90.00 µs, 20.0% above the floor", SUM):
        assert fact in prompt
    for fact in (
        "38 registers",
        "16 bytes spilled",
        "75%",
        "takes 12 µs of CPU time",
        "L2 hit rate: 3",
        "{{ 7 * 7 }}",
    ):
        assert fact in prompt


def test_a_prompt_says_what_bounds_the_parent_and_how_it_does_at_each_shape(archive):
    archive.move_to(replace(CARD, uuid="1", bound="arithmetic"), replace(BRIEF, timed=["a", "b"]))
    seed, study = archive.add(SUM, "seed", "sum.py"), Study(archive, Settings(random_seed=0))
    archive.record(seed, "screen", timed(200, confirmed=True))
    prompt = study.ask().prompt
    assert "The task is bound by arithmetic" in prompt and "plan in a few lines" in prompt
    assert "- At size=26214400: 103.0 µs, and the baseline 54.5\n- At size=52428800: 200.0" in prompt
    assert prompt.count("- At size") == 2
    archive.record(seed, "screen", timed(200, host_us=180.0))
    assert "bound by its launches" in (prompt := study.ask().prompt) and "by arithmetic" not in prompt


def test_a_parent_with_no_kernel_is_to_be_fused_and_only_its_later_prompts_get_a_focus(study):
    assert "give it kernels of its own" in study.ask().prompt
    seed = next(path for path in built_in_seeds("vectorsum", "h100") if "triton" in path.name)
    answer(study, seed.read_text(), timed(20))
    prompts = [study.ask().prompt for _ in range(3)]
    assert ["Focus on this" in each for each in prompts] == [False, True, True]
    assert not any("kernels of its own" in each for each in prompts)


def test_a_prompt_gives_each_kernels_share_for_the_parent_and_for_torch_compile(study):
    theirs = [("sm90_gemm", 60.0), ("triton_poi_fused_0", 20.0)]
    compiled = study.archive.add(SUM + "a = 0\n", "seed", "torch.compile")
    study.archive.record(compiled, "screen", timed(85, inductor="def call(args): ...", device_times=theirs))
    assert study.ask().prompt.count("- 75%, 60.0 µs: sm90_gemm\n- 25%, 20.0 µs: triton_poi_fused_0\n") == 1
    ours = [("mine" * 100, 40.0), *((f"small_{n}", 2.0) for n in range(20))]
    answer(study, SUM + "a = 1\n", timed(82, device_times=ours))
    prompt = study.ask().prompt
    for line in ("75%, 60.0 µs: sm90_gemm", "50%, 40.0 µs: mine", "25%, 20.0 µs: 10 other kernels"):
        assert line in prompt
    assert "mine" * 100 not in prompt and "µs: mine" not in study.ask(lean=True).prompt


def test_every_operator_comes_up_and_inspirations_are_from_other_cells(archive):
    for number, path in enumerate(built_in_seeds("vectorsum", "h100")):
        archive.record(archive.add(path.read_text(), "seed", path.name), "screen", timed(80 + number))
    study = Study(archive, Settings(random_seed=0))
    tickets = [study.ask() for _ in range(60)]
    assert {ticket.operator for ticket in tickets} == {"edit", "rewrite", "crossover", "port"}
    assert len({ticket.parent for ticket in tickets}) >= 4

    def cell(id):
        return archive.population.structure(archive.candidate(id).structure).cell

    assert all(cell(ticket.others) != cell(ticket.parent) for ticket in tickets if ticket.others)
    assert all(ticket.others for ticket in tickets if ticket.operator == "crossover")


def test_a_far_slower_program_is_no_second_parent(archive):
    fast, near, *_, slow = built_in_seeds("vectorsum", "h100")
    for path, time_us in ((fast, 80), (near, 200), (slow, 800)):
        archive.record(archive.add(path.read_text(), "seed", path.name), "screen", timed(time_us))
    study = Study(archive, Settings(random_seed=0))
    others = {study.ask().others for _ in range(60)}
    assert {archive.candidate(id).note for id in others if id} == {near.name}


def test_a_failure_is_sent_back_twice_and_no_more(study):
    failed = answer(study, SUM + "a = 0\n", Result("compile_error", "line 3: no such ``` thing"))
    for attempt in (1, 2):
        ticket = study.ask()
        assert (ticket.operator, ticket.parent) == (
            "repair",
            failed.id,
        ) and "no such ``` thing" in ticket.prompt
        failed = study.tell(ticket.id, fenced(SUM + f"a = {attempt}\n"))
        study.archive.record(failed, "screen", Result("wrong", "no such ``` thing"))
    assert study.ask().operator != "repair"


def test_edits_that_miss_are_sent_back_with_the_nearest_lines_but_prose_is_not(study):
    assert study.tell(study.ask().id, "I cannot help.").status == "compile_error"
    ticket = study.ask()
    assert ticket.operator != "repair"
    missed = study.tell(ticket.id, "<<<<<<< SEARCH\nreturn data[1].sum()\n=======\npass\n>>>>>>> REPLACE")
    repair = study.ask()
    assert (missed.digest, repair.operator, repair.parent) == (None, "repair", ticket.parent)
    assert "data[0].sum()" in missed.reason and missed.reason in repair.prompt


def test_the_history_is_bounded_and_keeps_the_best_and_the_latest(study):
    for n in range(60):
        answer(study, SUM + f"a = {n}\n", timed(70 if n == 3 else 95), f"idea number {n}.")
    prompt = study.ask().prompt
    assert "idea number 3. => 70.00 µs, from a parent at" in prompt and "idea number 59." in prompt
    assert prompt.count("idea number") <= prompting.FASTEST + prompting.RECENT
    assert "idea number" not in study.ask(lean=True).prompt


def test_a_ticket_is_used_once(study):
    first, second = study.ask(), study.ask()
    child = study.tell(second.id, fenced(SUM + "a = 1\n"))
    with pytest.raises(UsageError, match=f"is used: it gave {child.id}"):
        study.tell(second.id, fenced(SUM + "a = 2\n"))
    with pytest.raises(UsageError, match="no ticket"):
        study.tell("'; DROP TABLE tickets --", "")
    assert study.tell(first.id, fenced(SUM + "a = 2\n")).status == "queued"


def test_a_seed_that_writes_its_input_is_sent_back_and_then_rewritten(archive):
    writer = archive.add(SUM, "seed", "")
    archive.record(writer, "screen", timed(80, **REJECTED))
    tickets = [Study(archive, Settings()).ask() for _ in range(2)]
    assert [(each.operator, each.parent) for each in tickets] == [
        ("repair", writer.id),
        ("rewrite", writer.id),
    ]
    assert all("writes into its input" in each.prompt for each in tickets)


def test_the_time_of_a_kernel_that_is_rejected_later_is_in_no_prompt(study):
    archive, source = study.archive, SUM + "K = 0  # knob: 0, 1, 2\n"
    writer = answer(study, source, timed(11), "write to the input")
    for value, time_us in ((1, 71), (2, 72)):
        variant = archive.add(source.replace("K = 0", f"K = {value}"), "tuner", "", writer)
        archive.record(variant, "screen", timed(time_us))
    child = answer(study, SUM + "a = 1\n", timed(95), "go on from there")
    assert child.parent == writer.id and "from a parent at 11.00" in study.ask().prompt
    archive.record(writer, "confirm", timed(11, **REJECTED))
    tickets = [study.ask() for _ in range(12)]
    assert not [each for each in tickets if writer.id in (each.parent, each.others) or "11.00" in each.prompt]
    assert any("K tried: 1: 71.00, 2: 72.00" in each.prompt for each in tickets)


def test_the_bandit_gives_nothing_for_a_kernel_that_is_rejected_later(study):
    for n in range(20):
        model, time_us = ("cheat", 10) if n % 2 else ("honest", 95)
        child = answer(study, SUM + f"a = {n}\n", timed(time_us))
        study.charge(child.ticket, Reply("", model, 1, 1, None, False))
        if model == "cheat":
            study.archive.record(child, "confirm", timed(time_us, **REJECTED))
    chance = random.Random(0)
    chosen = [bandit.choose(study.store, ("honest", "cheat"), chance) for _ in range(200)]
    assert chosen.count("honest") > 150


def test_a_folder_overrides_one_template_and_keeps_the_rest(study):
    Path("reply.j2").write_text("Answer in {{ parent.language }}.")
    study.store.put("templates", prompting.read_overrides(Path()))
    prompt = Study(study.archive, Settings()).ask().prompt
    assert prompt.endswith("Answer in PyTorch.\n") and "Sum a vector." in prompt


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("repley.j2", "", "Did you mean reply.j2"),
        ("reply.j2", "\n{% if %}", "reply.j2, line 2"),
        ("reply.j2", "{{ nothing }}", "'nothing' is undefined"),
        ("notes.txt", "", "no .j2 template"),
    ],
)
def test_a_bad_template(study, name, text, words):
    Path(name).write_text(text)
    with pytest.raises(UsageError, match=words):
        study.store.put("templates", prompting.read_overrides(Path()))
        Study(study.archive, Settings()).ask()


def test_the_bandit_favours_the_model_that_brings_gains(study):
    chance, chosen = random.Random(0), []
    for n in range(60):
        chosen.append(model := bandit.choose(study.store, ("idle", "keen"), chance))
        child = answer(study, SUM + f"a = {n}\n", timed(88 - n if model == "keen" else 99))
        study.charge(child.ticket, Reply("", model, 1, 1, None, False))
    assert "idle" in chosen and chosen[20:].count("keen") >= 34


def test_a_reply_that_two_processes_find_is_kept_once_and_half_of_one_is_left(study):
    first, second, reply = study.ask(), study.ask(), Reply(fenced(SUM + "a = 1\n"), "m", 5, 7, 0.5, False)
    study.back_up(first.id, reply)
    (half := study.store.folder / f"reply-{second.id}.json").write_text('{"text": "Id')
    study.recover()
    study.keep(first.id, reply)
    assert spending(study.archive) == Spending(1, 12, 0.5) and len(study.archive.queue()) == 1
    assert list(study.store.folder.glob("reply-*")) == [half]
