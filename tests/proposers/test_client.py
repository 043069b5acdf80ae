import json
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest
from endpoint import HANG_UP, Endpoint, Raw, completion

from evolve.evaluator.protocol import UsageError
from evolve.proposers.llm.client import Client, Reply
from evolve.proposers.llm.defaults import PREFERRED
from evolve.proposers.llm.faults import Declined, Down, ModelRefused, Refused, TooLong
from evolve.proposers.llm.prices import list_price

KEY = "sk-test-0123456789abcdef"
USAGE = {"prompt_tokens": 1000, "completion_tokens": 500}


def error(status, message, headers=None, **fields):
    return Raw(status, {"error": {"message": message, **fields}}, headers or {})


def gemini(status, message):
    return Raw(status, [{"error": {"code": status, "message": message}}])


def ask(answer, model="scripted", key=KEY, **options):
    with Endpoint(lambda prompt: answer) as endpoint:
        return Client(endpoint.url, key, **options).complete(model, "p" * 350)


def strict(objection):
    """An endpoint that answers unless it has an objection to the request."""
    endpoint = Endpoint(lambda prompt: objection(endpoint.requests[-1]) or "fine")
    return endpoint


def parameters(endpoint):
    return [{k: v for k, v in sent.items() if k not in ("model", "messages")} for sent in endpoint.requests]


def test_a_request_and_its_reply():
    with Endpoint(str.upper) as endpoint:
        reply = Client(endpoint.url, KEY + "\n", 99, 0.5).complete("scripted", "say é\ud800\0")
    assert reply == Reply("SAY É\ufffd", "scripted", 2, 2, None, False)
    message = {"role": "user", "content": "say é\ufffd"}
    assert endpoint.requests == [
        {"model": "scripted", "messages": [message], "max_tokens": 99, "temperature": 0.5}
    ]
    assert endpoint.requests[0].headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("key", [None, ""])
def test_no_key_is_needed_and_none_is_sent(monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with Endpoint(str.upper) as endpoint:
        assert Client(endpoint.url, key).complete("scripted", "a").text == "A"
    assert "authorization" not in endpoint.requests[0].headers


FAULTS = {
    "OpenAI key": (
        error(401, "Incorrect API key provided", code="invalid_api_key"),
        Refused,
        "OPENAI_API_KEY",
    ),
    "OpenAI quota": (error(429, "You exceeded your quota", code="insufficient_quota"), Refused, "no credit"),
    "OpenAI model": (error(404, "It does not exist", code="model_not_found"), ModelRefused, "Check --model"),
    "OpenAI region": (error(403, "Country not supported"), Refused, "from this network"),
    "OpenAI rate": (error(429, "Rate limit reached", code="rate_limit_exceeded"), Down, "Rate limit"),
    "OpenAI context": (error(400, "Too many", code="context_length_exceeded"), TooLong, "Too many"),
    "OpenAI tier": (error(429, "Request too large for gpt-4o on tokens per min"), TooLong, "too large"),
    "OpenAI policy": (error(400, "Your prompt was flagged", code="invalid_prompt"), Declined, "flagged"),
    "Anthropic credit": (error(400, "Your credit balance is too low"), Refused, "no credit"),
    "Anthropic context": (error(400, "prompt is too long: 210000 tokens > 200000"), TooLong, "210000"),
    "Anthropic load": (error(529, "Overloaded"), Down, "Overloaded"),
    "Gemini key": (gemini(400, "API key not valid."), Refused, "400: API key not valid.\nSet OPENAI_API_KEY"),
    "Gemini context": (gemini(400, "The input token count (9) exceeds the maximum number"), TooLong, "9"),
    "Gemini rate": (gemini(429, "You exceeded your current quota, check billing. limit: 5"), Down, "quota"),
    "Gemini free tier": (gemini(429, "Quota exceeded, limit: 0, model: pro"), Refused, "no credit"),
    "OpenRouter credit": (error(402, "Needs more credits, or fewer max_tokens"), Refused, "no credit"),
    "OpenRouter model": (error(400, "x/y is not a valid model ID"), ModelRefused, "Check --model"),
    "OpenRouter route": (error(404, "No endpoints found for x/y."), ModelRefused, "Check --model"),
    "OpenRouter moderation": (error(403, "It requires moderation", code=403), Declined, "moderation"),
    "OpenRouter 200, key": (error(200, "No auth", code=401), Refused, "OPENAI_API_KEY"),
    "OpenRouter 200, credit": (error(200, "Spent", code=402), Refused, "no credit"),
    "OpenRouter 200, rate": (error(200, "Slow down", code=429), Down, "429: Slow down"),
    "OpenRouter 200, context": (error(200, "No", code="context_length_exceeded"), TooLong, "No"),
    "OpenRouter 200, midway": (completion("half a", "error"), Down, "502"),
    "vLLM model": (Raw(404, {"message": "The model `m` does not exist."}), ModelRefused, "Check --model"),
    "Ollama model": (
        Raw(404, {"error": 'model "m" not found, try pulling it'}),
        ModelRefused,
        "Check --model",
    ),
    **{f"status {s}": (error(s, "Later"), Down, f"{s}: Later") for s in (408, 500, 502, 503, 504)},
    "proxy's page": (Raw(502, "<html>\n" + "Bad gateway " * 9999), Down, "Bad gateway"),
    "proxy's limit": (Raw(413, "<html>"), TooLong, "413"),
    "web page": (Raw(200, "<html>Set your invalid api key"), Down, "--base-url"),
    "no body": (Raw(200), Down, "no completion"),
    "no UTF-8": (Raw(200, b"\xff\xfe\x00\x1b[2J"), Down, "no completion"),
    "half of JSON": (Raw(200, '{"choices": [{"mess'), Down, "no completion"),
    "deep JSON": (Raw(200, "[" * 100_000), Down, "no completion"),
    "other JSON": (Raw(200, [1, 2]), Down, "no completion"),
    "hang-up": (HANG_UP, Down, "No reply from"),
    "filtered": (completion("half a", "content_filter"), Declined, "content_filter"),
    "refusal": (Raw(200, {"choices": [{"message": {"refusal": "I will not"}}]}), Declined, "I will not"),
    "OpenAI spend limit": (error(429, "No", code="project_spend_limit_exceeded"), Refused, "no credit"),
    "OpenAI shutdown": (error(400, "The model `gpt-5` has been deprecated"), ModelRefused, "deprecated"),
    "OpenAI access": (error(403, "Project p has no access", code="model_not_found"), ModelRefused, "access"),
    "OpenAI out of tokens": (error(400, "max_tokens or model output limit was reached"), Declined, "limit"),
    "OpenAI effort": (error(400, "No 'hgih'", param="reasoning_effort"), Refused, "--reasoning-effort"),
    "Azure deployment": (error(404, "No such", code="DeploymentNotFound"), ModelRefused, "Check --model"),
    "Azure filter": (error(400, "Ask the model less", code="content_filter"), Declined, "less"),
    "OpenRouter reserved credit": (
        error(402, "Wait", metadata={"limit_source": "openrouter_in_flight_budget"}),
        Down,
        "402: Wait",
    ),
    "OpenRouter 402 with a wait": (error(402, "Wait", {"Retry-After": "2"}), Down, "402: Wait"),
    "OpenRouter budget": (
        error(403, "Over the guardrail", metadata={"limit_source": "openrouter_guardrail_budget"}),
        Refused,
        "no credit",
    ),
    "unknown, in plain text": (Raw(400, "Odd"), Declined, "Odd"),
    "unknown": (error(400, "Odd"), Declined, "Odd"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_told_by_its_kind_in_a_line_or_two_with_no_second_try(name):
    answer, kind, words = FAULTS[name]
    with Endpoint(lambda prompt: answer) as endpoint, pytest.raises(kind, match=words) as fault:
        Client(endpoint.url, KEY).complete("m", "p")
    lines = str(fault.value).split("\n")
    assert len(lines) <= 2
    assert all(line.isprintable() and len(line) < 500 for line in lines)
    assert len(endpoint.requests) == 1
    assert isinstance(fault.value, UsageError) == issubclass(kind, Refused)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("7", 7),
        ("0.5", 0.5),
        (formatdate(0, usegmt=True), 0),
        *[(x, None) for x in ("soon", "-1", "nan", "inf")],
    ],
)
def test_retry_after(header, seconds):
    with pytest.raises(Down) as down:
        ask(error(429, "Slow down", {"Retry-After": header}))
    assert down.value.retry_after == seconds


def test_retry_after_as_a_date_or_in_words():
    with pytest.raises(Down) as dated:
        ask(error(503, "Later", {"Retry-After": formatdate(time.time() + 3600, usegmt=True)}))
    with pytest.raises(Down) as worded:
        ask(gemini(429, "Quota exceeded.\nPlease retry in 11.5s."))
    assert 3500 < dated.value.retry_after <= 3600
    assert worded.value.retry_after == 11.5


def test_an_endpoint_that_has_stopped_is_down():
    with Endpoint(str) as endpoint:
        client = Client(endpoint.url, KEY)
    for call in (lambda: client.complete("m", "p"), client.models):
        with pytest.raises(Down, match=f"No reply from {endpoint.url}"):
            call()


def test_silence_times_out():
    done = threading.Event()
    with Endpoint(lambda prompt: str(done.wait(30))) as endpoint, pytest.raises(Down, match="timed out"):
        Client(endpoint.url, KEY, timeout=0.1).complete("m", "p")
    done.set()


def test_keep_alive_spaces_do_not_hold_off_the_timeout():
    with pytest.raises(Down, match="did not end"):
        ask(Raw(200, (time.sleep(0.01) or b" " for _ in range(3000))), timeout=0.5)


def test_a_body_that_breaks_off_is_down():
    with pytest.raises(Down, match="No reply from"):
        ask(Raw(200, iter([b'{"choices"']), {"Content-Length": "999"}))


def test_a_url_that_is_not_the_endpoints():
    with Endpoint(str.upper) as endpoint:
        url = endpoint.url
        for bad in (url[:-3], url[7:], "ftp" + url[4:], url.replace("/v1", "x/v1"), url + "\x01"):
            with pytest.raises(Refused, match="--base-url"):
                Client(bad, KEY).complete("m", "p")
        for good in (url + "/", url + "/chat/completions"):
            assert Client(good, KEY).complete("m", "p").text == "P"


def test_a_reasoning_model_is_asked_its_way_from_then_on_and_others_as_before():
    def objection(sent):
        if sent["model"] == "o3" and "max_tokens" in sent:
            words = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
            return error(400, words, code="unsupported_parameter", param="max_tokens")
        return sent["model"] == "o3" and "temperature" in sent and error(400, "No", param="temperature")

    with strict(objection) as endpoint:
        client = Client(endpoint.url, KEY, temperature=0.7)
        assert [client.complete(model, "p").text for model in ("o3", "o3", "llama")] == ["fine"] * 3
    usual, its_way = {"max_tokens": 64000, "temperature": 0.7}, {"max_completion_tokens": 64000}
    assert parameters(endpoint) == [usual, its_way | {"temperature": 0.7}, its_way, its_way, usual]


@pytest.mark.parametrize(
    "words",
    [
        "max_tokens is too large: 64000. This model supports at most 4096 completion tokens",
        "max_tokens: 64000 > 4096, which is the maximum allowed number of output tokens for opus-20240229",
        "<400> Invalid max_tokens value, the valid range of max_tokens is [1, 4096]",
    ],
)
def test_a_model_with_a_lower_limit_gets_that_limit(words):
    with strict(lambda sent: sent["max_tokens"] > 4096 and error(400, words)) as endpoint:
        client = Client(endpoint.url, KEY)
        assert [client.complete("m", "p").text for _ in range(2)] == ["fine"] * 2
    assert [sent["max_tokens"] for sent in endpoint.requests] == [64000, 4096, 4096]


@pytest.mark.parametrize(
    "words",
    [
        "you requested {total} tokens ({read} in the messages, {limit} in the completion).",
        "you requested {limit} output tokens and your prompt contains at least {read} input tokens.",
        "you requested about {total} tokens ({read} of text input, {limit} in the output).",
    ],
)
@pytest.mark.parametrize(
    ("window", "limits"), [(68000, [64000, None, None, 64000]), (8192, [64000, *[None] * 3])]
)
def test_a_limit_that_overflows_the_context_gives_way_and_a_prompt_that_does_is_too_long(
    words, window, limits
):
    def objection(sent):
        read, limit = len(sent.prompt), sent.get("max_tokens", 0)
        detail = words.format(total=read + limit, read=read, limit=limit)
        message = f"This model's maximum context length is {window} tokens. However, {detail}"
        return read + limit > window and Raw(400, {"object": "error", "message": message, "code": 400})

    with strict(objection) as endpoint:
        client = Client(endpoint.url, KEY)
        assert [client.complete("m", "p" * n).text for n in (5000, 6000, 10)] == ["fine"] * 3
        assert [sent.get("max_tokens") for sent in endpoint.requests] == limits
        with pytest.raises(TooLong, match="maximum context length"):
            client.complete("m", "p" * 90000)


def test_an_endpoint_that_objects_to_everything_is_not_asked_forever_and_teaches_nothing():
    def objection(sent):
        return sent.prompt == "bad" and error(400, "temperature, max_tokens, max_completion_tokens")

    with strict(objection) as endpoint:
        client = Client(endpoint.url, KEY, temperature=1)
        with pytest.raises(Declined):
            client.complete("m", "bad")
        client.complete("m", "good")
    assert parameters(endpoint)[3:] == [{}, {"max_tokens": 64000, "temperature": 1}]


def test_a_limit_that_is_never_low_enough_is_given_up():
    with strict(lambda sent: error(400, f"max_tokens is over {sent['max_tokens'] - 1}")) as endpoint:
        client = Client(endpoint.url, KEY)
        with pytest.raises(Declined, match="max_tokens"):
            client.complete("m", "p")
    assert len(endpoint.requests) < 10


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (completion(""), ""),
        (completion(None), ""),
        (completion(7), ""),
        (completion([{"type": "thinking", "text": "hm"}, {"type": "text", "text": "a"}, "b", None]), "ab"),
        (completion("a\0\ud800"), "a\ufffd"),
        *[(Raw(200, {"choices": choices}), "") for choices in ([], None, [None], [{"message": None}], "ab")],
        (Raw(200, "\n \n" + json.dumps(completion("a").body), {"Content-Type": "text/plain"}), "a"),
    ],
)
def test_content_of_any_shape_is_text(answer, text):
    assert ask(answer).text == text


@pytest.mark.parametrize("usage", [None, {}, "x", {"prompt_tokens": -1, "completion_tokens": float("nan")}])
def test_with_no_usage_tokens_are_estimated(usage):
    reply = ask(completion("r" * 700, usage=usage))
    assert (reply.input_tokens, reply.output_tokens) == (100, 200)


def test_reasoning_counts_as_output():
    assert ask(completion("r", usage=USAGE | {"total_tokens": 4000})).output_tokens == 3000
    message = {"content": None, "reasoning_content": "t" * 700}
    reply = ask(Raw(200, {"choices": [{"message": message, "finish_reason": "length"}]}))
    assert (reply.text, reply.output_tokens, reply.cut_short) == ("", 200, True)


def test_cost_is_the_users_price_then_the_endpoints_then_the_list_price():
    billed, plain = completion("r", usage=USAGE | {"cost": 0.25}), completion("r", usage=USAGE)
    cached = completion("r", usage=USAGE | {"prompt_tokens_details": {"cached_tokens": 800}})
    assert ask(billed, "gpt-4o", price=(2, 10)).cost == pytest.approx(0.007)
    assert ask(billed, "gpt-4o", price=(0, 0)).cost == 0
    assert ask(billed, "gpt-4o").cost == 0.25
    assert 0 < ask(cached, "gpt-4o").cost < ask(plain, "gpt-4o").cost < 0.1
    assert ask(plain, "scripted").cost is None


def test_known_prices():
    def known_price(model):
        return list_price(model, 1, 1) is not None

    assert all(map(known_price, ["gpt-4o", "claude-sonnet-4-5", "models/gemini-2.5-pro", "openai/gpt-4o"]))
    assert known_price(PREFERRED[0])
    assert not any(map(known_price, ["scripted", "", "a/b", "deepseek-r1:8b"]))


@pytest.mark.parametrize("key", [KEY, "sk-1234", "a+b/c=d.e"])
def test_a_key_that_the_server_echoes_goes_no_further(key):
    echoes = [
        error(status, "." * pad + f" Bearer {key}") for status in (200, 400, 401, 500) for pad in (0, 345)
    ]
    for answer in (*echoes, Raw(502, key), Raw(200, {"choices": [{"message": {"refusal": key}}]})):
        with pytest.raises((Refused, Down, Declined)) as fault:
            ask(answer, key=key)
        assert key[:6] not in "".join(traceback.format_exception(fault.value))
    assert ask(f"a{key}b {key[:3]}\0{key[3:]}", key=key).text == "a***b ***"


def test_a_stand_in_for_a_key_does_not_spoil_the_program():
    assert ask("EMPTY = 0", key="EMPTY").text == "EMPTY = 0"


def test_a_key_that_cannot_be_sent_and_a_password_in_the_url_are_not_shown():
    for key in ("sk-sécret", "sk-s\ncret"):
        with pytest.raises(Refused, match="OPENAI_API_KEY") as fault:
            ask("fine", key=key)
        assert "cret" not in str(fault.value)
    with Endpoint(lambda prompt: error(500, "No")) as endpoint, pytest.raises(Down) as fault:
        Client(endpoint.url.replace("//", "//me:hunter2@"), None).complete("m", "p")
    assert str(fault.value) == f"{endpoint.url} answered 500: No"


@pytest.mark.parametrize(
    ("models", "names"),
    [
        (["a", "b"], ["a", "b"]),
        ([], []),
        (Raw(404), None),
        (Raw(200, "<html>"), None),
        (Raw(200, {"data": None}), None),
        (error(401, "Missing scopes: api.model.read"), None),
        (
            [
                {"id": "gone", "shutdown_date": "2020-01-01"},
                {"id": "expired", "expiration_date": "2020-01-01"},
                {"id": "going", "shutdown_date": "2999-01-01"},
                {"id": "staying", "shutdown_date": None},
                {"id": "odd", "shutdown_date": ["soon"]},
            ],
            ["going", "staying", "odd"],
        ),
    ],
)
def test_the_models_that_an_endpoint_lists(models, names):
    with Endpoint(str, models) as endpoint:
        assert Client(endpoint.url, None).models() == names


def test_listing_models_with_a_bad_key_is_refused():
    with Endpoint(str, error(401, "No")) as endpoint, pytest.raises(Refused, match="OPENAI_API_KEY"):
        Client(endpoint.url, KEY).models()


def test_the_query_of_a_url_goes_with_every_request():
    query = "?api-version=2025-04-01-preview&sig=a%2Fb"
    with Endpoint(str.upper) as endpoint:
        client = Client(f"{endpoint.url}/chat/completions{query}", KEY)
        assert (client.models(), client.complete("m", "p").text) == (["scripted"], "P")
    assert endpoint.targets == [f"/v1/models{query}", f"/v1/chat/completions{query}"]
    assert endpoint.requests[0].headers["api-key"] == KEY and client.name.endswith("/completions")


def test_a_reasoning_effort_is_sent_and_is_dropped_with_a_warning_where_it_is_unknown(caplog):
    def objection(sent):
        unknown = sent["model"] == "plain" and "reasoning_effort" in sent
        return unknown and error(400, "No", code="unsupported_parameter", param="reasoning_effort")

    with strict(objection) as endpoint:
        client = Client(endpoint.url, KEY, reasoning_effort="high")
        for model in ("thinker", "plain", "plain"):
            client.complete(model, "p")
    assert [sent.get("reasoning_effort") for sent in endpoint.requests] == ["high", "high", None, None]
    assert caplog.text.count("plain takes no --reasoning-effort") == 1
    assert float(endpoint.requests[0].headers["x-stainless-read-timeout"]) == 3600


@pytest.mark.parametrize(
    ("refusal", "limit"),
    [
        (error(402, "Use fewer max_tokens. You requested up to 64000, but can only afford 20000."), 20000),
        (error(429, "Request too large: Limit 30000. The input or output tokens must be reduced."), None),
    ],
)
def test_the_reply_limit_gives_way_to_a_small_balance_or_rate_limit(refusal, limit):
    with strict(lambda sent: sent.get("max_tokens", 0) > 20000 and refusal) as endpoint:
        assert Client(endpoint.url, KEY).complete("m", "p").text == "fine"
    assert [sent.get("max_tokens") for sent in endpoint.requests] == [64000, limit]


@pytest.mark.parametrize(
    ("usage", "upstream", "dollars"),
    [
        ({"cost": 0.25, "is_byok": True}, 5, 5.25),
        ({"cost": 0, "is_byok": True}, 5, 5),
        ({"cost": 0.25}, 5, 5.25),
        ({"cost": 5, "is_byok": False}, 5, 5),
        ({"cost": 5}, 5, 5),
        ({"cost": 5}, None, 5),
    ],
)
def test_openrouters_upstream_cost_is_counted_once(usage, upstream, dollars):
    usage = USAGE | usage | {"cost_details": {"upstream_inference_cost": upstream}}
    assert ask(completion("r", usage=usage)).cost == dollars


def test_requests_run_side_by_side():
    together, prompts = threading.Barrier(8, timeout=30), list("abcdefgh")

    def answer(prompt):
        together.wait()
        return prompt

    with Endpoint(answer) as endpoint, ThreadPoolExecutor(8) as pool:
        client = Client(endpoint.url, KEY)
        assert list(pool.map(lambda prompt: client.complete("gpt-4o", prompt).text, prompts)) == prompts


def test_importing_is_light():
    heavy = "{'openai', 'genai_prices', 'torch'} & set(sys.modules)"
    code = f"import sys, evolve.programs.edits, evolve.proposers.llm.client; print({heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
