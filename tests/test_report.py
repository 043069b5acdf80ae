import contextlib
import random
import shutil
from itertools import product

import pytest
import synthetic
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright
from synthetic import HOSTILE

from evolve import features, founding, program
from evolve.evaluator.protocol import CaseTime, Machine, Result
from evolve.report import findings, highlight, knobs, packs
from evolve.report.history import History
from evolve.report.page import render
from evolve.text import plain

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE_MS = 90_000
MINUS = "\N{MINUS SIGN}"
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a run's report from disk. Any error or request fails the test."""

    @contextlib.contextmanager
    def open_report(archive, anchor="", **options):
        (file := tmp_path / "report.html").write_text(render(archive), encoding="utf-8")
        page, troubles = browser.new_page(offline=True, **options), []
        page.set_default_timeout(PATIENCE_MS)
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(error.stack))
        page.on(
            "request", lambda request: request.url.startswith(file.as_uri()) or troubles.append(request.url)
        )
        page.goto(file.as_uri() + anchor)
        page.wait_for_selector("body[data-ready]")
        yield page
        assert not troubles and not page.evaluate("window.attacked")
        page.close()

    return open_report


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return synthetic.small(tmp_path_factory.mktemp("runs") / "small")


def draw_all(page):
    for chart in page.locator(".chart").all():
        chart.scroll_into_view_if_needed()
        expect(chart).to_have_attribute("data-drawn", "true")


def point_at(page, chart, candidate):
    """Moves the mouse onto the candidate's point, and returns where that is."""
    page.locator(chart).scroll_into_view_if_needed()
    page.wait_for_selector(f"{chart}[data-drawn]")
    find = """(points, id) => {
        const box = points.find((point) => point.__data__.data === id).getBoundingClientRect();
        return [box.x + box.width / 2, box.y + box.height / 2];
    }"""
    place = page.locator(f"{chart} .scatterlayer .point").evaluate_all(find, candidate.id)
    page.mouse.move(*place)
    expect(page.locator(f"{chart} .hovertext")).to_contain_text(candidate.id)
    return place


def visit(page, anchor):
    page.evaluate("(anchor) => { location.hash = anchor }", anchor)
    expect(page.locator("#candidate h1")).to_contain_text(anchor.split("/")[0])


def plotted(page, chart):
    return set(
        page.locator(chart).evaluate("(chart) => chart.data.flatMap((trace) => trace.customdata ?? [])")
    )


def words(page, selector):
    return " ".join(page.inner_text(selector).split())


def test_from_a_point_to_its_candidate_and_its_diff(opened, small):
    archive, named = small
    with opened(archive) as page:
        for chart in ("#progress-chart", "#lineage-chart"):
            page.mouse.click(*point_at(page, chart, named["tuned"]))
            expect(page.locator("#candidate h1")).to_have_text(f"{named['tuned'].id} confirmed")
            assert page.url.endswith(f"#{named['tuned'].id}") and named["tuned"].digest in words(
                page, "#candidate"
            )
            page.get_by_text(f"Diff against {named['seed'].id}").click()
            expect(page.locator(".code .removed")).to_contain_text("THREADS = 256")
            expect(page.locator(".code .added")).to_contain_text("THREADS = 512")
            page.go_back()
            page.go_back()
            expect(page.locator(chart)).to_be_in_viewport()


def test_the_overview(opened, small):
    archive, named = small
    with opened(archive) as page:
        draw_all(page)
        headline = words(page, "#headline")
        for fact in (
            "Mock GPU",
            "torch 2.11",
            "81.00 ± 0.08 µs",
            "1.235",
            f"{MINUS}14.74%",
            "+8.00%",
            "2,589 GB/s",
            "300 samples",
            "compute-sanitizer found nothing. Found at evaluation 3 of 6.",
        ):
            assert fact in headline
        steps = [" ".join(step.split()) for step in page.locator(".story li").all_inner_texts()]
        assert "THREADS 256 → 512" in steps[1] and f"{MINUS}5.26% ± 0.50%" in steps[1]
        assert "+ read-only loads" in steps[2] and f"{MINUS}10.00%" in steps[2]
        assert plotted(page, "#lineage-chart") == {each.id for each in named.values()}
        for switch in ("Wall time", "All"):
            page.get_by_role("button", name=switch, exact=True).click()
            assert plotted(page, "#progress-chart") == {each.id for each in named.values()} - {
                named["queued"].id
            }
        expect(page.locator("#progress-chart .xtitle")).to_have_text("wall time, seconds")
        rates = page.locator("#sizes-chart").evaluate("(chart) => chart.data[1].y")
        assert len(rates) == 6 and rates[-1] == pytest.approx(4 * 52_428_800 / 81e3)
        assert page.get_attribute(".grid a", "href") == f"#{named['lucky'].id}"
        assert "LOADS" in words(page, "#knobs") and "mock-large 2 50% 1 1 10.00%" in words(page, "#proposers")
        page.select_option("#status", "ok")
        page.select_option("#origin", "tuner")
        page.fill("#search", "loads")
        expect(page.locator("#list .standing")).to_have_text(["screened", "confirmed"])


def test_a_link_opens_a_candidate_with_its_evidence(opened, small):
    archive, named = small
    best, source = named["best"], archive.source(named["best"])
    with opened(archive, f"#{best.id}") as page:
        shown = words(page, "#candidate")
        assert "Rank 3 of 5" in shown and "confirmation ok 81.00 ± 0.08 µs 300 321" in shown
        assert all(f"size={size} " in shown for size in synthetic.SIZES)
        lines = page.locator(".code > div").all_text_contents()
        assert lines == [f"{number}{line}" for number, line in enumerate(source.splitlines(), 1)]
        assert {"def", "__global__"} <= set(page.locator(".code .keyword").all_text_contents())
        cited = set(page.locator(".techniques a").all_text_contents())
        assert cited == {f"{found.name} line {found.line}" for found in features.techniques(source)}
        page.locator(".techniques").get_by_text("read-only loads").click()
        expect(page.locator(".cited")).to_contain_text("__ldg")
        expect(page.locator(".cited")).to_be_in_viewport()
        page.get_by_text("Prompt and reply").click()
        expect(page.locator("#tabs pre")).to_have_text(["The reply.", "The prompt."])
        for other in named.values():
            visit(page, other.id)


def test_hostile_text_stays_text(opened, tmp_path):
    """In every place that a run's text reaches: it wins, it fails, and it names a seed, a knob and a card."""
    machine = Machine("mock", HOSTILE, "0", {HOSTILE: HOSTILE}, baseline_us=100.0, warnings=[HOSTILE])
    archive = synthetic.empty(tmp_path / "<i>run", machine)
    source = f"TEXT = 0  # knob: 0, 1, {HOSTILE!r}\n# {HOSTILE}\n"
    seed = synthetic.confirm(archive, archive.add(source, "seed", HOSTILE), 95)
    for value, time_us in ((1, 97), (HOSTILE, 90)):
        tuned = archive.add(program.with_knobs(source, {"TEXT": value}), "tuner", HOSTILE, seed)
        tuned = synthetic.screen(archive, tuned, time_us)
    best, wrong = (
        synthetic.answer(archive, tuned, f"{source}N = {n}  # {HOSTILE}", *[HOSTILE] * 4) for n in (1, 2)
    )
    synthetic.confirm(archive, best, 80, warnings=[HOSTILE], cases=[CaseTime(HOSTILE, 80, 100, None)])
    archive.record(wrong, "screen", Result("wrong", HOSTILE))
    text, planted = plain(HOSTILE), "main img, main script, #overview h1 *, .bar i"
    with opened(archive) as page:
        draw_all(page)
        for part in ("#headline", "#story", "#proposers", "#failures", "#list", "footer"):
            assert text[:100] in page.text_content(part), part
        assert text[:39] in page.text_content("#sizes-chart")
        point_at(page, "#lineage-chart", wrong)
        assert text[:50] in page.text_content("#lineage-chart .hovertext")
        assert page.locator(planted).count() == 0
        for tab, shown in (("source", ".code"), ("diff", ".code .added"), ("prompt", "#tabs pre")):
            visit(page, f"{wrong.id}/{tab}")
            expect(page.locator(shown).last).to_contain_text(text)
            assert page.locator(planted).count() == 0
        assert not {"\x1b", "\u202e"} & set(page.text_content("html"))


@pytest.mark.parametrize("seeds", [0, 2])
def test_a_run_with_nothing_timed(opened, tmp_path, seeds):
    archive = synthetic.empty(tmp_path / "run", machine=None, gpu="h100")
    queued = [archive.add(f"N = {n}", "seed", f"seed_{n}.py") for n in range(seeds)]
    with opened(archive) as page:
        draw_all(page)
        assert ("2 queued. evolve resume" if seeds else "This run has no candidates") in words(
            page, "#headline"
        )
        for seed in queued:
            visit(page, seed.id)
            expect(page.locator(".code")).to_contain_text(archive.source(seed))


def test_a_run_in_which_everything_failed(opened, tmp_path):
    archive = synthetic.empty(tmp_path / "run")
    for number, status in enumerate(["crashed", "wrong", "wrong", "timeout"]):
        candidate = archive.add(f"N = {number}", "seed", "seed.py")
        archive.record(candidate, "screen", Result(status, synthetic.FAILURES[status].format(number)))
    with opened(archive) as page:
        draw_all(page)
        assert "No kernel is correct" in words(page, "#headline")
        assert words(page, "#failures tbody tr").startswith("2 wrong")
        assert "crashed seed seed.py: CUDA_ERROR_ILLEGAL_ADDRESS" in words(page, "#list")
        page.click("#failures a")
        expect(page.locator("#candidate pre")).to_contain_text("expected exactly")


def test_a_long_run_drops_the_least_notable_and_fits_a_phone(opened, tmp_path, monkeypatch):
    archive = synthetic.search(tmp_path / "run", 450)
    monkeypatch.setattr(packs, "PROGRAM_BYTES", 1)
    run = History(archive)
    with opened(archive, viewport={"width": 375, "height": 700}, color_scheme="dark") as page:
        draw_all(page)
        assert len(plotted(page, "#progress-chart")) == 450
        assert {step.id for step in run.line} < plotted(page, "#lineage-chart") and "of 450" in words(
            page, "#lineage-note"
        )
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        visit(page, f"{run.leader.id}/diff")
        expect(page.locator(".code .added").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        visit(page, last := run.candidates[-1].id)
        assert f"evolve show --id {last}" in words(page, "#candidate")


def test_a_missing_program_costs_only_its_own_source(opened, tmp_path):
    archive, named = synthetic.small(tmp_path / "run")
    archive.store.path(named["tuned"].digest).unlink()
    with opened(archive, f"#{named['tuned'].id}") as page:
        assert "is missing or has changed" in words(page, "#candidate")
        visit(page, named["best"].id)
        expect(page.locator(".code")).to_contain_text("__ldg")


def test_a_gain_is_dated_by_its_finding_not_its_confirmation(opened, tmp_path):
    archive, named = synthetic.small(tmp_path / "run")
    synthetic.confirm(archive, named["lucky"], 79)
    with opened(archive) as page:
        assert "Found at evaluation 4 of 6" in words(page, "#headline")
        page.wait_for_selector("#progress-chart[data-drawn]")
        line = "(chart) => chart.data.find((trace) => trace.name === 'confirmed best').x"
        assert page.locator("#progress-chart").evaluate(line) == [1, 2, 3, 4, 6]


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


@given(
    st.lists(st.integers(0, 5), max_size=40),
    st.integers(0, 40),
    st.integers(0, 9),
    st.lists(st.integers(0, 9), max_size=9),
)
def test_a_diff_turns_the_parent_into_the_child(old, start, length, inserted):
    new = old[:start] + inserted + old[start + length :]
    rows = [row for hunk in packs.hunks(old, new) for row in hunk]
    assert all((not a or old[a - 1] == text) and (not b or new[b - 1] == text) for a, b, text in rows)
    removed, added = {a for a, b, _ in rows if not b}, {b for a, b, _ in rows if not a}
    kept = [text for line, text in enumerate(old, 1) if line not in removed]
    assert kept == [text for line, text in enumerate(new, 1) if line not in added]


def test_colouring_keeps_the_text_and_follows_the_language():
    source = "A = '''\nit's prose\n'''\nB = r\"\"\"\n/* a\nfor */\nint i;\n\"\"\"\nfor"
    expected = ["python", "string", "string", "python", "cuda", "comment", "cuda", "string", "python"]
    assert highlight.languages(source) == expected
    seed, chance = (founding.SEEDS / "vectorsum/cuda_collector.py").read_text(), random.Random(0)
    for _ in range(10):
        mangled = "".join(chance.choice([c] * 50 + ['"""', "/*", "\n", "\\"]) for c in seed[-1500:])
        for line, language in zip(mangled.split("\n"), highlight.languages(mangled), strict=True):
            assert "".join(text for _, text in highlight.spans(line, language)) == line


def test_many_cases_get_a_row_each_under_what_tells_them_apart(opened, tmp_path):
    with opened(synthetic.of_a_user(tmp_path / "run", tmp_path / "ran")) as page:
        draw_all(page)
        ticks = page.locator("#sizes-chart .ytick").all_text_contents()
        assert len(set(ticks)) == 20 and ticks[0] == "batch=1, length=128"
        assert (
            "no gain over the reference" in (headline := words(page, "#headline")) and "GB/s" not in headline
        )
