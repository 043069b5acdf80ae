"""Whole runs on the CPU against a real local HTTP server, whose replies are scripted."""

import itertools
import threading
import time
from pathlib import Path

import driving
import pytest
from driving import SLOW, SLOWER_WITH_K, SUM, WRONG, fenced, saved
from endpoint import Endpoint, Raw, completion
from in_process import evolve, shown

from evolve import Run, UsageError
from evolve.cli import doctor
from evolve.proposers.agent import spending
from evolve.proposers.llm import proposer as llm
from evolve.settings import Settings
from evolve.storage.records import Ticket

KEY = "sk-test-0123456789abcdef"
DOWN = Raw(503, {"error": {"message": "overloaded"}}, {"Retry-After": "0"})
NO_ACCESS = Raw(404, {"error": {"message": "You have no access to it", "code": "model_not_found"}})
UNUSABLE = ["text-embedding-3-small", "whisper-1", {"id": "gpt-5-mini", "shutdown_date": "2020-01-01"}]
TODAY = [*UNUSABLE, "gpt-6.3-astra", "gpt-6-luna", "gpt-6.1-terra"]
TUNABLE = "K = 0  # knob: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9\n" + SLOWER_WITH_K


def distinct():
    count = itertools.count()
    return lambda _: fenced(f"{SLOW}\nMARK = {next(count)}\n")


def in_turn(*replies):
    queue, rest = list(replies), distinct()
    return lambda prompt: queue.pop(0) if queue else rest(prompt)


def made(source=SUM, **options):
    return Run.create(task="vectorsum", gpu="cpu", seed_file=saved("seed.py", source), **options)


def outcomes(run):
    return [(candidate.origin, candidate.status) for candidate in run.candidates[1:]]


def test_a_run_from_the_command_line_improves_on_its_seed_and_keeps_the_key_nowhere():
    peeks = (
        "import os\n\nraise RuntimeError(str(dict(os.environ)) + open('/proc/self/environ').read())\n" + SUM
    )
    script = in_turn(f"No. {KEY}", fenced(SLOW), fenced(peeks), fenced(WRONG), fenced(SUM, "do not sleep"))
    with Endpoint(script, models=TODAY) as endpoint:
        options = [
            "--proposers",
            "llm",
            "--iterations",
            "5",
            "--concurrency",
            "1",
            "--seed-file",
            saved("s.py", SLOW),
        ]
        variables = {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": endpoint.url}
        output = driving.evolve("run", "--task", "vectorsum", "--gpu", "cpu", *options, **variables)
    run = shown()
    statuses = [candidate["status"] for candidate in run["candidates"]]
    assert statuses == ["ok", "compile_error", "duplicate", "compile_error", "wrong", "ok"]
    assert (run["best"]["origin"], run["best"]["note"]) == ("llm", "do not sleep")
    assert run["candidates"][1]["path"] is None and "PATH" in run["candidates"][3]["reason"]
    assert "Asking gpt-6.1-terra" in output and "2,000,000 tokens" in output and KEY not in output
    assert {request["model"] for request in endpoint.requests} == {"gpt-6.1-terra"}
    assert endpoint.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert not [
        file for file in Path("runs").rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()
    ]


@pytest.fixture
def keyed(monkeypatch):
    """Makes an endpoint, and sets the environment as for a user who has only a key."""

    def make(answer, models):
        endpoint = Endpoint(answer, models)
        monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        return endpoint

    return make


@pytest.mark.parametrize(("listed", "requests"), [(UNUSABLE, 0), (TODAY, 2)], ids=["unlisted", "refused"])
def test_with_no_usable_model_the_tuner_goes_on_unless_the_llm_was_asked_for(
    warm, keyed, caplog, listed, requests
):
    with keyed(lambda _: NO_ACCESS, listed) as endpoint:
        (run := made(TUNABLE)).search(iterations=3)
        assert outcomes(run) == [("tuner", "ok")] * 3 and len(endpoint.requests) == requests
        assert caplog.text.count("--model") == 1
        with pytest.raises(llm.NoModel):
            run.propose(1)
        with pytest.raises(UsageError, match=r"no usable model|No default model can be used"):
            run.search(iterations=1, proposers="llm")


def test_an_endpoint_that_comes_up_with_no_usable_model_stops_only_the_llm(keyed, caplog):
    with keyed(distinct(), DOWN) as endpoint:
        proposer = llm.Llm(made()._archive, Settings())
        assert proposer.trouble and proposer.will_retry
        endpoint.models = UNUSABLE
        while proposer.will_retry:
            assert not proposer.propose()
            time.sleep(0.01)
            proposer.collect()
    assert proposer.stuck and not proposer.trouble and caplog.text.count("no usable model") == 1


def test_a_refused_default_gives_way_to_the_next_but_a_named_model_does_not(keyed):
    def answer(prompt):
        return NO_ACCESS if endpoint.requests[-1]["model"] == "gpt-6.1-terra" else fenced(SUM + "a = 1\n")

    with keyed(answer, TODAY) as endpoint:
        assert [candidate.status for candidate in made().propose(1, reasoning_effort="low")] == ["queued"]
        sent = [(request["model"], request["reasoning_effort"]) for request in endpoint.requests]
        assert sent == [("gpt-6.1-terra", "low"), ("gpt-6-luna", "low")]
        passed_over, chosen = doctor._models(Settings())
        assert passed_over[0] == "note" and chosen == ("ok", "model", "gpt-6-luna answers")
        with pytest.raises(UsageError, match="no access"):
            made().propose(1, model="gpt-6.1-terra")


def test_doctor_leaves_a_model_room_to_reason(keyed):
    def answer(_):
        return "Yes." if endpoint.requests[-1]["max_tokens"] > 2000 else completion("", "length")

    with keyed(answer, TODAY) as endpoint:
        assert list(doctor._models(Settings())) == [("ok", "model", "gpt-6.1-terra answers")]


def refusing(words, seconds=0, after=0):
    count, reply = itertools.count(), distinct()

    def answer(prompt):
        if next(count) < after:
            return reply(prompt)
        time.sleep(seconds)
        return Raw(400, {"error": {"message": words}})

    return answer


@pytest.mark.parametrize(
    "how",
    [
        {"words": "Odd"},
        {"words": "Odd max_tokens, max_completion_tokens or temperature"},
        {"words": "Odd, and slow to say so", "seconds": llm.HEAD_START + 0.3},
        {"words": "Odd, from now on", "after": 1},
    ],
    ids=lambda how: how["words"],
)
def test_a_lasting_refusal_draws_few_requests_and_is_named(how):
    with Endpoint(refusing(**how)) as endpoint, pytest.raises(UsageError, match=r"keep being refused.*Odd"):
        made(base_url=endpoint.url, concurrency=64, temperature=1).propose(500)
    assert len(endpoint.requests) <= 20


def test_a_lasting_refusal_ends_a_run_that_has_the_tuner(warm):
    with Endpoint(refusing("Odd")) as endpoint, pytest.raises(UsageError, match="Odd"):
        (run := made(TUNABLE)).search(budget=60, base_url=endpoint.url)
    assert len(endpoint.requests) <= 20 and run.best


def test_one_models_replies_do_not_hide_anothers_lasting_refusal():
    def answer(prompt):
        return refuse(prompt) if endpoint.requests[-1]["model"] == "bad" else "No program."

    refuse = refusing("Odd")
    with Endpoint(answer) as endpoint, pytest.raises(UsageError, match="Requests to bad keep"):
        made(base_url=endpoint.url, model="good,bad", concurrency=1, random_seed=1).propose(100)


def test_occasional_moderation_ends_nothing_and_is_paid_for():
    turns, reply = itertools.count(), distinct()
    filtered = completion("", "content_filter", usage={"prompt_tokens": 10, "completion_tokens": 5})
    with Endpoint(lambda prompt: reply(prompt) if next(turns) % 3 == 0 else filtered) as endpoint:
        run = made(base_url=endpoint.url, concurrency=1)
        assert [candidate.status for candidate in run.propose(18)].count("queued") == 6
    assert spending(run._archive).replies == 18


@pytest.mark.parametrize(
    ("reply", "words"), [(completion("hm", "length"), "--max-reply-tokens"), (completion(""), "empty")]
)
def test_useless_replies_are_not_paid_for_again_and_again(reply, words):
    with Endpoint(lambda _: reply) as endpoint, pytest.raises(UsageError, match=words):
        made(base_url=endpoint.url, concurrency=64).propose(500)
    assert len(endpoint.requests) == 8


def test_a_temporary_402_is_waited_out():
    reserved = Raw(402, {"error": {"message": "Credit is reserved"}}, {"Retry-After": "0"})
    with Endpoint(in_turn(reserved)) as endpoint:
        assert [candidate.status for candidate in made(base_url=endpoint.url).propose(1)] == ["queued"]


def test_a_refused_key_ends_the_run_with_status_2_and_it_can_be_resumed(warm, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with Endpoint(lambda _: Raw(401, {"error": {"message": f"Incorrect API key: {KEY}"}})) as endpoint:
        options = ["--model", "m", "--base-url", endpoint.url, "--seed-file", saved("s.py", TUNABLE)]
        error = evolve("run", "--task", "vectorsum", "--gpu", "cpu", *options, status=2)
        assert "OPENAI_API_KEY" in error and "evolve resume" in error and KEY not in error
        assert len(error.splitlines()) == 2 and Run().best
        endpoint.answer = distinct()
        Run().search(iterations=1)
    assert ("llm", "ok") in outcomes(Run())


def test_requests_go_side_by_side_and_a_count_is_shared_with_the_tuner(warm):
    together, reply = threading.Barrier(2, timeout=60), distinct()

    def answer(prompt):
        together.wait()
        return reply(prompt)

    with Endpoint(answer) as endpoint:
        (run := made(TUNABLE)).search(iterations=6, base_url=endpoint.url)
    assert sorted(outcomes(run)) == [("llm", "ok")] * 2 + [("tuner", "ok")] * 4
    assert {request["model"] for request in endpoint.requests} == {"scripted"}  # The server's only one.


def test_the_tuner_goes_on_while_the_endpoint_is_down(warm, caplog):
    with Endpoint(lambda _: DOWN) as endpoint:
        (run := made(TUNABLE)).search(iterations=4, base_url=endpoint.url)
    assert outcomes(run) == [("tuner", "ok")] * 4 and "the LLM pauses" in caplog.text


def test_with_no_tuner_a_pause_is_waited_out_and_an_endpoint_that_stays_down_ends_the_run(warm, monkeypatch):
    monkeypatch.setattr(llm, "TRIES", 2)
    run = made(proposers="llm", base_url="http://127.0.0.1:1/v1", concurrency=1)
    with Endpoint(in_turn(DOWN, DOWN)) as endpoint:
        run.search(iterations=1, base_url=endpoint.url)
    assert outcomes(run) == [("llm", "ok")] and len({request.prompt for request in endpoint.requests}) == 1
    with pytest.raises(UsageError, match="stays down"):
        run.search(iterations=1)
    assert len(run.candidates) == 2


def test_a_long_retry_after_is_not_cut_short(warm):
    with Endpoint(
        lambda _: Raw(429, {"error": {"message": "slow down"}}, {"Retry-After": "3600"})
    ) as endpoint:
        run = made(proposers="llm", base_url=endpoint.url, concurrency=1)
        with pytest.raises(UsageError, match="slow down"):
            run.propose(1)
    assert len(endpoint.requests) == 1


def test_a_prompt_that_is_too_long_is_shortened_and_a_useless_reply_costs_one_proposal():
    too_long = Raw(400, {"error": {"code": "context_length_exceeded", "message": "too many tokens"}})
    declined = Raw(403, {"error": {"message": "Your input was flagged by moderation"}})
    script = in_turn(too_long, declined, completion(None), completion(fenced(SUM + "a = 1\n"), "length"))
    with Endpoint(script) as endpoint:
        run = made(base_url=endpoint.url, concurrency=1)
        statuses = [candidate.status for candidate in run.propose(4)]
        assert statuses == ["compile_error"] * 3 + ["queued"]
        assert len(endpoint.requests[1].prompt) < len(endpoint.requests[0].prompt)
        endpoint.answer = lambda _: too_long
        with pytest.raises(UsageError, match="Even a short prompt"):
            run.propose(1)


@pytest.mark.parametrize(
    "cap", [{"max_tokens_total": 2500}, {"max_cost": 2.5, "price": "1000,1000"}], ids=str
)
def test_a_cap_stops_the_run_within_one_reply_and_holds_across_a_resume(warm, cap):
    reply, usage = distinct(), {"prompt_tokens": 900, "completion_tokens": 100}
    with Endpoint(lambda prompt: completion(reply(prompt), usage=usage)) as endpoint:
        run = made(proposers="llm", base_url=endpoint.url, **cap)
        assert "--max-" in run.search(iterations=20) and "--max-" in run.search(iterations=20)
    assert len(endpoint.requests) == 3 and spending(run._archive).tokens == 3000


def test_a_cap_on_cost_is_not_ignored_where_the_price_is_unknown():
    with Endpoint(distinct()) as endpoint, pytest.raises(UsageError, match="--price"):
        made(base_url=endpoint.url, max_cost=1).propose(5)
    assert len(endpoint.requests) == 1


def test_a_run_is_filled_without_its_gpu_and_keeps_every_prompt_and_reply():
    evolve("run", "--task", "vectorsum", "--gpu", "B999", "--queue-only", "--seed-file", saved("s.py", SUM))
    with Endpoint(distinct()) as endpoint:
        evolve("propose", "-n", "3", "--base-url", endpoint.url, "--hint", "Use the force.")
    assert [(c["origin"], c["status"]) for c in shown()["candidates"][1:]] == [("llm", "queued")] * 3
    tickets = Run()._store.select(Ticket)
    assert sorted(t.prompt for t in tickets) == sorted(request.prompt for request in endpoint.requests)
    assert all("MARK" in t.reply and "Use the force." in t.prompt and "b999" in t.prompt for t in tickets)
    assert "'b999', which is not here" in evolve("resume", status=2)


def test_half_a_surrogate_pair_in_a_reply_a_hint_or_a_file_name_crashes_nothing():
    half = "\udcff"  # How Python passes on a byte of an argument or a file name that is not UTF-8.
    reply = fenced(f"{SUM}a = 1  # {half}\n", f"an idea {half}")
    run = Run.create(
        task="vectorsum", gpu="cpu", seed_file=saved(f"seed{half}.py", SUM), hint=f"Mind {half}."
    )
    with Endpoint(lambda _: reply) as endpoint:
        run.propose(1, base_url=endpoint.url)
    assert "Mind \ufffd." in endpoint.requests[0].prompt
    run.tell(run.ask().id, reply.replace("a = 1", "a = 2"), evaluate=False)
    assert [c.note for c in run.candidates] == ["seed\ufffd.py", "an idea \ufffd", "an idea \ufffd"]
    assert all(run.source(c.id).endswith("# \ufffd\n") for c in run.candidates[1:])
    with pytest.raises(UsageError, match="no candidate"):
        run.source(half)
    with pytest.raises(UsageError, match="no ticket"):
        run.tell(half, reply)


def test_a_full_disk_stops_a_run_clearly_and_the_replies_wait_for_room(warm):
    with Endpoint(lambda _: "Words. " * 9999 + fenced(SUM + "a = 1\n")) as endpoint:
        run = made(proposers="llm", base_url=endpoint.url)
        run._store.execute(f"PRAGMA max_page_count = {run._store.value('PRAGMA page_count') + 10}")
        with pytest.raises(UsageError, match=r"full.*Free some space"):
            run.search(iterations=1)
    run = Run()
    assert outcomes(run) == [] and run._store.value("PRAGMA integrity_check") == "ok"
    run.search(iterations=0)
    assert outcomes(run) == [("llm", "ok")] and spending(run._archive).replies == 1
