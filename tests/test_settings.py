from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evolve.evaluator.protocol import UsageError
from evolve.settings import PARSERS, Settings, read_config, resolve

ANYTHING = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("90s", 90), ("10m", 600), ("2H", 7200), ("1h30m", 5400), ("1.5 min", 90), ("45", 45)],
        *[("1h30", 5400), ("2m30", 150), ("1h 2m 3", 3723), ("2 hours", 7200), ("1d12", 129_600)],
    ],
)
def test_budgets(text, seconds):
    assert Settings().with_({"budget": text}).budget == seconds


@pytest.mark.parametrize(
    "text", ["soon", "", "0s", "-5m", "nan", "inf", "5ms", "1e3", "m", "5s3", "1:30", "1.2.3"]
)
def test_a_bad_budget_is_told_what_a_good_one_is(text):
    with pytest.raises(UsageError, match=r"--budget .* 90s, 10m or 2h"):
        Settings().with_({"budget": text})


@given(st.sampled_from([field.name for field in fields(Settings)]), ANYTHING | st.lists(ANYTHING, max_size=3))
def test_any_value_is_refused_clearly_or_survives_being_kept(name, value):
    assert name in PARSERS
    try:
        settings = Settings().with_({name: value})
    except UsageError as error:
        assert name.replace("_", "-") in str(error)
    else:
        assert Settings().with_(settings.to_json()) == settings


def test_a_files_paths_start_from_its_folder(tmp_path):
    (tmp_path / "c.toml").write_text('seed-file = "a.py"\nmodel = ["x", "y"]\nbudget = "1m"\n')
    settings = Settings().with_(read_config(tmp_path / "c.toml"))
    assert (settings.seed_file, settings.model, settings.budget) == (
        (str(tmp_path / "a.py"),),
        ("x", "y"),
        60,
    )


@pytest.mark.parametrize(("task", "is_path"), [("vectorsum", False), ("mine", True), ("mien", False)])
def test_so_does_its_task_unless_that_is_a_name(tmp_path, task, is_path):
    for name in ("vectorsum", "mine"):
        (tmp_path / "sub" / name).mkdir(parents=True)
    (file := tmp_path / "sub/c.toml").write_text(f'task = "{task}"')
    assert Settings().with_(read_config(file)).task == (str(file.parent / task) if is_path else task)


@pytest.mark.parametrize(("given", "devices"), [("0, 2", (0, 2)), ([1, 0], (1, 0)), (0, (0,))])
def test_devices(given, devices):
    assert Settings().with_({"devices": given}).devices == devices


@pytest.mark.parametrize("address", ["local", "head", "ray://head:10001", "head:0", "head:70000"])
def test_ray_takes_only_what_names_a_cluster_that_is_there(address):
    with pytest.raises(UsageError, match="auto, or the head's HOST:PORT"):
        Settings().with_({"ray": address})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("budgte = 5", "Did you mean budget"),
        ('api_key = "sk-secret"', "OPENAI_API_KEY"),
        ("budget = 5m", "not TOML"),
        pytest.param("hint = " + "[" * 5000 + "]" * 5000, "nests too deeply", id="deep arrays"),
        pytest.param("a." * 500_000 + "a = 1", "nests too deeply", id="a deep key"),
        pytest.param("iterations = " + "9" * 5000, "not TOML", id="a huge number"),
        ("concurrency = 0", "concurrency in c.toml"),
    ],
)
def test_a_bad_file(text, words):
    Path("c.toml").write_text(text)
    with pytest.raises(UsageError, match=words) as error:
        read_config(Path("c.toml"))
    assert "sk-secret" not in str(error.value)


def test_the_environment_yields_to_what_was_chosen_but_not_to_what_was_only_used(monkeypatch):
    monkeypatch.setenv("EVOLVE_MODEL", "environment")
    kept = {"model": ["kept"], "budget": 5}
    assert resolve(kept, [], {}).model == ("environment",)
    assert resolve(kept, ["model"], {}).model == ("kept",)
    assert resolve(kept, ["model"], {"model": "given"}).model == ("given",)
    assert resolve(kept, [], {}).budget is None


def test_secrets_in_a_url_are_not_kept():
    settings = Settings().with_({"base_url": "http://me:secret@127.0.0.1:8000/v1?key=secret"})
    assert settings.to_json()["base_url"] == "http://127.0.0.1:8000/v1"


def test_azures_api_version_is_kept():
    settings = Settings().with_({"base_url": "http://127.0.0.1/v1?api-key=secret&api-version=preview"})
    assert settings.to_json()["base_url"] == "http://127.0.0.1/v1?api-version=preview"


@pytest.mark.parametrize("typed", ["a,b", "a, b", ["a", "b,a"]])
def test_models_may_be_listed_between_commas(typed):
    assert Settings().with_({"model": typed}).model == ("a", "b")


def test_a_count_may_be_typed_as_the_help_shows_it():
    assert Settings().with_({"max_tokens_total": "2,000,000"}).max_tokens_total == 2_000_000


def test_an_earlier_releases_limit_on_replies_holds_only_if_the_user_chose_it():
    assert resolve({"max_reply_tokens": 16_000}, [], {}).max_reply_tokens is None
    assert resolve({"max_reply_tokens": 16_000}, ["max_reply_tokens"], {}).max_reply_tokens == 16_000
