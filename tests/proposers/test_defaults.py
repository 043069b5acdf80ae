"""The models that a run takes from an endpoint's list when the user names none."""

import pytest
from endpoint import Endpoint, Raw

from evolve.proposers.llm.client import Client
from evolve.proposers.llm.defaults import PREFERRED, NoModel, default_models

KEY = "sk-test-0123456789abcdef"
GONE = {"id": "gpt-5-mini", "shutdown_date": "2020-01-01"}


@pytest.mark.parametrize(
    ("listed", "chosen"),
    [
        (
            ["whisper-1", GONE, "gpt-6-luna", "gpt-6.3-astra", "gpt-6.1-terra"],
            ["gpt-6.1-terra", "gpt-6-luna"],
        ),
        ([GONE | {"id": "gpt-6.1-terra"}, "gpt-6-luna", "gpt-6.3-astra"], ["gpt-6-luna"]),
        (["openai/gpt-6.1-terra:batch", "openai/gpt-6.1-terra", "x/y"], ["openai/gpt-6.1-terra"]),
        (["/srv/embedded/llama"], ["/srv/embedded/llama"]),
        (["nomic-embed-text", "qwen3:8b"], ["qwen3:8b"]),
        (Raw(404), list(PREFERRED)),
    ],
)
def test_the_default_models_come_from_the_endpoints_list(listed, chosen):
    with Endpoint(str, listed) as endpoint:
        assert default_models(Client(endpoint.url, KEY)) == chosen


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ([], "no usable model"),
        ([GONE], "no usable model"),
        ([GONE, "text-embedding-3-small", "tts-1", "gpt-image-2", "gpt-audio"], "no usable model"),
        (["llama", "qwen"], "--model: it has llama, qwen"),
    ],
)
def test_a_list_with_no_default_model(listed, words):
    with Endpoint(str, listed) as endpoint, pytest.raises(NoModel, match=words):
        default_models(Client(endpoint.url, KEY))
