import base64
import csv
import io
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import synthetic
from driving import ROOT, on_terminal
from in_process import evolve
from synthetic import FORMULA, HOSTILE

from evolve.cli import COMMANDS, layout
from evolve.evaluator import device
from evolve.evaluator.protocol import Machine
from evolve.search.archive import Archive
from evolve.storage.store import Store


def row(table, candidate):
    return next(line for line in table.split("\n\n")[1].splitlines() if candidate.id in line)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    archive, named = synthetic.small(tmp_path_factory.mktemp("runs") / "small")
    return archive.store.folder, named


def test_the_ranking_tells_the_best_from_the_fastest(small):
    folder, named = small
    table = evolve("show", folder)
    assert f"Best: {named['best'].id} at 81.00 ± 0.08 µs, 1.235x torch.sum (100.00 µs), 8.0% above" in table
    assert row(table, named["lucky"]).split()[:8] == [
        "1",
        named["lucky"].id,
        "80.50",
        "±",
        "0.30",
        "µs",
        "-0.62%",
        "screened",
    ]
    assert "confirmed" in row(table, named["close"]) and "beside the best: too close" in row(
        table, named["close"]
    )
    assert row(table, named["best"]).split()[0] == "3" and " best " in row(table, named["best"])
    assert "the reply has no program" in row(table, named["mute"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--status", "failed"], ["hostile", "mute"]),
        (["--status", "wrong,QUEUED"], ["queued", "hostile"]),
        (["--origin", "seed", "--origin", "llm", "--status", "ok"], ["best", "seed"]),
        (["--status", "confirmed,queued", "--origin", "tuner"], ["close", "tuned", "queued"]),
        (["--origin", "agent"], []),
        (["-n", "2"], ["lucky", "close"]),
        (["-n", 10**30, "--origin", "seed"], ["seed"]),
    ],
)
def test_filters_hold_for_csv_and_json(small, options, expected):
    folder, named = small
    ids = [named[name].id for name in expected]
    assert [
        row["id"] for row in csv.DictReader(io.StringIO(evolve("show", folder, "--csv", *options)))
    ] == ids
    assert {
        each["id"] for each in json.loads(evolve("show", folder, "--json", *options))["candidates"]
    } == set(ids)


def test_the_table_gives_the_compilers_error_the_spending_and_what_still_waits(tmp_path):
    archive, named = synthetic.awkward(tmp_path / "run")
    table = evolve("show", tmp_path / "run")
    assert row(table, named["tile"]).endswith('cuda.cu(41): error: identifier "tile" is undefined')
    tokens, cost = archive.store.rows("SELECT sum(input_tokens + output_tokens), sum(cost) FROM tickets")[0]
    assert "Not evaluated yet: 8." in table and f"Models: {tokens} tokens, ${cost:.4f}." in table


def test_the_origin_of_a_new_proposer_can_be_shown_and_chosen(tmp_path):
    archive, named = synthetic.small(folder := tmp_path / "run")
    child = synthetic.screen(archive, archive.add("N = 1", "Annealer", "cooler", named["seed"]), 99)
    table = evolve("show", folder, "--origin", "annealer")
    assert row(table, child).split()[-2:] == ["Annealer", "cooler"] and named["seed"].id not in table
    assert child.id in evolve("show", folder) and child.id in evolve("show", folder, "--csv")
    assert "llm, agent, Annealer." in evolve("show", folder, "--origin", "other", status=2)


def test_a_table_aligns_wide_letters_and_keeps_each_row_on_one_line():
    rows = [["[b]名前", "1", "one\ntwo :smile:"], ["", "100", "x" * 300]]
    assert layout.table(rows, right=(1,), cut=False).split("\n") == [
        "[b]名前    1  one two :smile:",
        "         100  " + "x" * 300,
    ]
    assert layout.table(rows).endswith("  " + "x" * 199 + "…")


def test_a_terminal_gets_rows_that_fit_and_no_colour_on_a_huge_source(tmp_path):
    archive, named = synthetic.small(folder := tmp_path / "run")
    hostile = row(on_terminal("show", folder, COLUMNS="120").replace("\r", ""), named["hostile"])
    assert len(hostile) == 120 and hostile.endswith("…")
    huge = archive.add("import os\n" + f"# {'x' * 100}\n" * 1000, "tuner", "", named["seed"])
    assert "\x1b" not in on_terminal("show", folder, "--id", huge.id)


def test_a_rejected_kernel_does_not_rank_by_its_time(tmp_path):
    archive, named = synthetic.small(tmp_path / "run")
    archive.record(named["queued"], "screen", synthetic.timed(70, status="rejected", reason="writes"))
    rows = csv.DictReader(io.StringIO(evolve("show", tmp_path / "run", "--csv")))
    assert [row["rank"] for row in rows] == ["1", "2", "3", "4", "5", "", "", ""]


def test_a_long_table_is_cut_and_says_so(tmp_path):
    synthetic.search(tmp_path / "long", 40)
    assert "20 of 40 are shown: --all" in evolve("show", tmp_path / "long")
    assert len(evolve("show", tmp_path / "long", "--all").split("\n\n")[1].splitlines()) == 41
    assert len(json.loads(evolve("show", tmp_path / "long", "--json"))["candidates"]) == 40


def test_one_candidate_by_the_start_of_its_id(small):
    folder, named = small
    shown = evolve("show", folder, "--id", named["best"].id[:5].upper())
    words = " ".join(shown.split())
    assert "81.00 ± 0.08 µs on the Mock GPU (the confirmed best)" in words
    assert (
        f"{named['seed'].id} 95.00 µs confirmed seed cuda_atomic.py {named['tuned'].id} 90.00 µs -5.26%"
        in words
    )
    assert f"faster than {named['tuned'].id} (-10.00% ± 0.50% in time)" in words
    assert all(f"size={size} " in words for size in synthetic.SIZES)
    assert "sum_tiles 38 16 128 256 75%" in words and "The prompt. Reply The reply." in words
    cited = words.split("read-only loads line ")[1].split()[0]
    assert "__ldg(x + i)" in next(line for line in shown.splitlines() if line.startswith(f"{cited:>5}  "))


def test_one_candidate_as_json(small):
    folder, named = small
    best = json.loads(evolve("show", folder, "--json", "--id", named["best"].id))
    assert best["lineage"] == [named[name].id for name in ("seed", "tuned", "best")]
    assert [each["mode"] for each in best["evaluations"]] == ["screen", "confirm", "sanitize"]
    assert (best["rank"], best["standing"], best["source"]) == (3, "best", Path(best["path"]).read_text())
    mute = json.loads(evolve("show", folder, "--json", "--id", named["mute"].id))
    assert (mute["source"], mute["reply"]) == (None, "Sorry.")
    assert "the reply has no program" in evolve("show", folder, "--id", named["mute"].id)


def test_diff_is_against_the_parent_or_another(small):
    folder, named = small

    def changed(*options):
        lines = evolve("diff", folder, *options).splitlines()[2:]
        return [" ".join(line.split("#")[0].split()) for line in lines if line[0] in "+-"]

    assert changed("--id", named["tuned"].id) == ["-THREADS = 256", "+THREADS = 512"]
    assert [line[0] for line in changed()] == ["-", "+"] and "__ldg" in changed()[1]
    assert changed("--against", named["seed"].id) == ["-THREADS = 256", "+THREADS = 512", *changed()]
    assert changed("--against", named["best"].id) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show --status fine", "Choose from: ok, wrong"),
        ("show --origin me", "Choose from: seed, tuner"),
        ("show --id zz", "has no candidate 'zz'"),
        ("show --csv --json", "--csv and --json do not go together"),
        ("show --id {best} --status ok", "--id and --status do not go together"),
        ("show --id {mute} --ptx", "gave no program"),
        ("show --id {lucky} --sass", "on a machine with the run's GPU (mock)"),
        ("diff --id {seed}", "has no parent. Choose another with --against"),
        ("diff --id {mute}", "gave no program"),
        ("report -o {folder}/archive.sqlite", "one of the run's own files"),
    ],
)
def test_bad_input_names_its_remedy(small, arguments, message):
    folder, named = small
    words = arguments.format(folder=folder, **{name: each.id for name, each in named.items()}).split()
    assert message in evolve(*words, folder, status=2)


def test_hostile_text_stays_text(small):
    folder, named = small
    one = ("--id", named["hostile"].id)
    for arguments in (("show",), ("show", "--csv"), ("show", *one), ("diff", *one)):
        shown = on_terminal(*arguments, folder, NO_COLOR="1", COLUMNS="400")
        assert "[bold red]rich[/] \\x1b[2J" in shown
        assert not {"\x1b", "\x07", "\u202e"} & set(shown)
    coloured = on_terminal("diff", *one, folder)
    assert "\x1b[" in coloured and "\x1b[2J" not in coloured and "\x1b]" not in coloured
    (cells,) = csv.DictReader(io.StringIO(evolve("show", folder, "--csv", "--status", "wrong")))
    assert cells["note"].startswith(f"'{FORMULA}") and cells["reason"].startswith("'@SUM")
    assert json.loads(evolve("show", folder, "--json", *one))["reply"] == HOSTILE


def test_ptx_and_sass_of_a_confirmed_kernel(tmp_path):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    pytest.importorskip("triton")
    _, built = nvrtc.nvrtcCreateProgram(
        b'extern "C" __global__ void twice(float* x) { *x *= 2; }', b"k.cu", 0, [], []
    )
    assert not nvrtc.nvrtcCompileProgram(built, 1, [b"--gpu-architecture=sm_90"])[0]
    ptx, cubin = bytes(nvrtc.nvrtcGetPTXSize(built)[1]), bytes(nvrtc.nvrtcGetCUBINSize(built)[1])
    nvrtc.nvrtcGetPTX(built, ptx)
    nvrtc.nvrtcGetCUBIN(built, cubin)
    archive = synthetic.empty(tmp_path / "run")
    good, bad = (archive.add(f"N = {n}", "seed", "seed.py") for n in (1, 2))
    module = {"ptx": ptx.rstrip(b"\0").decode(), "cubin": base64.b64encode(cubin).decode()}
    synthetic.confirm(archive, good, 90, assembly=[module])
    synthetic.confirm(archive, bad, 95, assembly=[{"ptx": "", "cubin": "AAAA"}])
    assert ".entry twice" in evolve("show", tmp_path / "run", "--ptx")
    assert "twice" in on_terminal("show", tmp_path / "run", "--ptx")
    assert "STG.E" in evolve("show", tmp_path / "run", "--sass", "--id", good.id)
    assert "Cannot read the cubin" in evolve("show", tmp_path / "run", "--sass", "--id", bad.id, status=2)
    assert "No PTX was seen" in evolve("show", tmp_path / "run", "--ptx", "--id", bad.id, status=2)


@pytest.mark.gpu
def test_sass_of_an_unconfirmed_kernel_comes_from_the_gpu(tmp_path):
    archive = synthetic.empty(tmp_path / "run", machine=None, gpu=device.cards()[0].short_name)
    seed = archive.add((ROOT / "seeds/vectorsum/triton_atomic.py").read_text(), "seed", "seed.py")
    assert "LDG" in evolve("show", tmp_path / "run", "--sass", "--id", seed.id)
    assert archive.candidate(seed.id).status == "queued"


def test_a_cpu_run_says_so(tmp_path):
    archive = synthetic.empty(tmp_path / "run", Machine("cpu", "CPU", "cpu", {}, baseline_us=100.0), "cpu")
    seed = synthetic.confirm(archive, archive.add("N = 1", "seed", "seed.py"), 90)
    assert "on the CPU" in evolve("show", tmp_path / "run")
    assert "90.00 ± 0.08 µs on the CPU" in evolve("show", tmp_path / "run", "--id", seed.id)
    assert "for the CPU, so they have no PTX" in evolve("show", tmp_path / "run", "--ptx", status=2)


def test_a_time_from_an_earlier_gpu_names_it(tmp_path):
    archive, named = synthetic.small(tmp_path / "run")
    archive.move_to(
        replace(synthetic.CARD, name="Other GPU", baseline_us=50.0, floor_us=40.0), synthetic.BRIEF
    )
    later = synthetic.screen(archive, named["queued"], 49)
    table = evolve("show", tmp_path / "run")
    assert "(on the Mock GPU)" in row(table, named["best"]) and row(table, later).split()[0] == "6"
    assert "8.0% above the floor" in table and "81.00 ± 0.08 µs on the Mock GPU" in table


def test_gpus_of_one_name_are_told_apart_and_ranked_by_their_own_baselines(tmp_path):
    archive, named = synthetic.small(tmp_path / "run")
    twin = replace(synthetic.CARD, uuid="1", baseline_us=50.0)
    archive.record(named["queued"], "screen", synthetic.timed(45, baseline_us=50.0, machine=twin))
    table = evolve("show", tmp_path / "run")
    assert "+11.11%" in (away := row(table, named["queued"])) and "(on the Mock GPU #2)" in away
    assert "(on the" not in row(table, named["best"])
    archive.move_to(replace(twin, name="Other GPU"), synthetic.BRIEF)
    assert "µs on the Mock GPU." in evolve("export", tmp_path / "run", "-o", tmp_path / "best.py")


def test_a_users_task_is_shown_by_its_name_and_none_of_its_code_runs(tmp_path):
    archive = synthetic.of_a_user(tmp_path / "run", trace := tmp_path / "ran")
    table = evolve("show", tmp_path / "run")
    assert "my_attention (20 cases" in table and "no gain over the reference" in table
    assert evolve("list", "--runs-dir", tmp_path).split()[-1] == "my_attention"
    one = evolve("show", tmp_path / "run", "--id", archive.leader().id)
    assert all(case.case in one for case in archive.result(archive.leader()).cases)
    with archive.store.transaction():
        archive.store.execute("DELETE FROM meta WHERE key = 'brief'")
    assert json.loads(evolve("show", tmp_path / "run", "--json"))["task"] == "my_attention"
    evolve("report", tmp_path / "run", "-o", tmp_path / "report.html")
    assert "<h1>my_attention on" in (tmp_path / "report.html").read_text() and not trace.exists()


def test_a_run_that_waits_for_its_gpu(tmp_path):
    place = ("--runs-dir", tmp_path)
    evolve("run", "--task", "vectorsum", "--gpu", "h100", "--queue-only", "--name", "waiting", *place)
    assert "vectorsum for the H100: nothing has been timed yet" in evolve("show", *place)
    shown = json.loads(evolve("show", "waiting", "--json", *place))
    assert (shown["best"], shown["baseline_us"]) == (None, None)
    assert "custom_kernel" in evolve("show", "--id", shown["candidates"][0]["id"], *place)
    assert "no confirmed kernel yet" in evolve("diff", *place, status=2)
    assert "waiting" in evolve("list", *place)


def test_list_goes_past_a_damaged_run(tmp_path):
    assert "There is no run" in evolve("list", "--runs-dir", tmp_path)
    synthetic.small(tmp_path / "good")
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/archive.sqlite").write_text("not a database" * 100)
    _, good, bad = evolve("list", "--runs-dir", tmp_path).splitlines()
    assert good.split()[3:] == ["mock", "8", "(1", "waiting)", "81.00", "µs", "1.235x", "vectorsum"]
    assert "Cannot open" in bad
    assert [run["name"] for run in json.loads(evolve("list", "--json", "--runs-dir", tmp_path))] == [
        "good",
        "bad",
    ]


def test_a_read_only_folder(tmp_path):
    _, named = synthetic.small(folder := tmp_path / "run")
    # Root may write anywhere, unless it gives that right up.
    before = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []

    def evolve(*arguments):
        command = [*before, sys.executable, "-m", "evolve", *arguments]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout

    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    try:
        assert subprocess.run([*before, "touch", folder / "new"], capture_output=True).returncode
        for arguments in (("show",), ("show", "--id", named["best"].id), ("diff",)):
            assert named["best"].id in evolve(*arguments, folder)
        assert "Wrote" in evolve("report", folder, "-o", tmp_path / "report.html")
    finally:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)


def test_a_run_that_is_being_written_is_seen_at_one_instant(tmp_path):
    _, named = synthetic.small(folder := tmp_path / "run")
    stop = threading.Event()

    def write():
        archive, time_us = Archive(Store(folder)), 80.0
        while not stop.wait(0.02):
            child = archive.add(f"N = {time_us}", "tuner", "", named["best"])
            synthetic.confirm(archive, child, time_us := 0.99 * time_us)

    (writer := threading.Thread(target=write)).start()
    try:
        documents = [json.loads(evolve("show", folder, "--json"))]
        while writer.is_alive() and len(documents[-1]["candidates"]) < len(documents[0]["candidates"]) + 10:
            documents.append(json.loads(evolve("show", folder, "--json")))
        evolve("report", folder, "-o", tmp_path / "report.html")
    finally:
        stop.set()
        writer.join()
    assert all(shown["best"] in shown["candidates"] for shown in documents)
    assert len(documents[0]["candidates"]) < len(documents[-1]["candidates"])


def test_reading_imports_nothing_heavy(small, tmp_path):
    folder, named = small
    synthetic.empty(tmp_path / "starting", machine=None)
    listing = ("list", "--runs-dir", tmp_path)
    for arguments in (
        ("--help",),
        listing,
        ("show", tmp_path / "starting"),
        ("show", folder, "--id", named["best"].id),
        ("diff", folder),
    ):
        command = [sys.executable, "-X", "importtime", "-m", "evolve", *map(str, arguments)]
        log = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
        imported = {line.split("|")[-1].strip() for line in log.splitlines()}
        assert "typer" in imported and not imported & {
            "torch",
            "optuna",
            "openai",
            "jinja2",
            "numpy",
            "plotly",
        }


def test_every_command_has_an_example():
    assert all(f"Example: evolve {name}" in command.__doc__ for name, command in COMMANDS.items())
    assert "Example: evolve show" in evolve("show", "--help")


def test_a_candidate_shows_each_kernels_share_of_its_time(tmp_path):
    archive = synthetic.empty(tmp_path / "run")
    seed, times = archive.add("a = 1", "seed", ""), [("sm90_gemm", 60.0), ("fused_norm", 20.0)]
    archive.record(seed, "screen", synthetic.timed(85, device_times=times))
    synthetic.confirm(archive, seed, 85)
    words = " ".join(evolve("show", tmp_path / "run", "--id", seed.id).split())
    assert "sm90_gemm 60.00 µs 75% fused_norm 20.00 µs 25%" in words
