import contextlib
import math
import random
from dataclasses import replace
from itertools import combinations

import pytest
import synthetic
from browsing import chromium
from playwright.sync_api import expect
from synthetic import HOSTILE

from evolve.evaluator.protocol import CaseTime, Machine, Result
from evolve.programs import features, program
from evolve.report import packs
from evolve.report.history import History
from evolve.report.page import render
from evolve.report.standings import cause
from evolve.support.text import plain

PATIENCE_MS = 90_000
MINUS = "\N{MINUS SIGN}"
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def opened(browser, tmp_path_factory):
    """Opens a run's report from disk. Any error or request fails the test."""

    @contextlib.contextmanager
    def open_report(archive, anchor="", **options):
        file = tmp_path_factory.mktemp("report") / "report.html"
        file.write_text(render(archive), encoding="utf-8")
        page, troubles = browser.new_page(offline=True, **options), []
        page.set_default_timeout(PATIENCE_MS)
        page.troubles = troubles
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


@pytest.fixture(scope="module")
def small_page(opened, small):
    with opened(small[0]) as page:
        yield page


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return synthetic.awkward(tmp_path_factory.mktemp("runs") / "awkward")


@pytest.fixture(scope="module")
def awkward_page(opened, awkward):
    """It opens at a candidate, by a short id, so Plotly starts only for a test that needs a chart."""
    permissions = ["clipboard-read", "clipboard-write"]
    with opened(awkward[0], f"#{awkward[1]['best'].id[:6].upper()}", permissions=permissions) as page:
        assert awkward[1]["best"].id in words(page, "#candidate h1")
        yield page


@contextlib.contextmanager
def shared(page, anchor=""):
    """A page that several tests use, from a new entry in its history."""
    page.evaluate("(anchor) => go(anchor)", anchor or "#headline")
    yield page
    assert not page.troubles


def hidden_sideways(page):
    """Whatever reaches past the screen's edge, or is cut or scrolled within its own box."""
    return page.evaluate("""() => [...document.querySelectorAll("body *:not(.chart *, option)")]
        .filter((node) => node.getBoundingClientRect().right > document.documentElement.clientWidth + 0.5
            || (getComputedStyle(node).overflowX !== "visible" && node.scrollWidth > node.clientWidth + 1))
        .map((node) => node.outerHTML.slice(0, 80))""")


def draw_all(page):
    for chart in page.locator(".chart").all():
        chart.scroll_into_view_if_needed()
        expect(chart).to_have_attribute("data-drawn", "true")


def point_at(page, chart, candidate):
    """Moves the mouse onto the candidate's point, and returns where that is."""
    page.locator(chart).scroll_into_view_if_needed()
    page.wait_for_selector(f"{chart}[data-drawn]")
    find = """(points, id) => {
        const point = points.find((point) => point.__data__.data === id);
        point.scrollIntoView({ block: "center" });
        const box = point.getBoundingClientRect();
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


def test_from_a_point_to_its_candidate_and_its_diff(small_page, small):
    _, named = small
    with shared(small_page) as page:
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


def test_the_overview(small_page, small):
    _, named = small
    with shared(small_page) as page:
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
        assert "LOADS" in words(page, "#knobs") and "mock-large 2 0 0 50% 1 1 10.00%" in words(
            page, "#proposers"
        )
        page.select_option("#status", "ok")
        page.select_option("#origin", "tuner")
        page.fill("#search", "loads")
        expect(page.locator("#list .standing")).to_have_text(["screened", "confirmed"])


def test_a_link_opens_a_candidate_with_its_evidence(small_page, small):
    archive, named = small
    best, source = named["best"], archive.source(named["best"])
    with shared(small_page, f"#{best.id}") as page:
        shown = words(page, "#candidate")
        assert "Rank 3 of 5" in shown and "confirmation ok 81.00 ± 0.08 µs 300 321" in shown
        assert all(f"size={size} " in shown for size in synthetic.SIZES)
        lines = page.locator(".code > div").all_text_contents()
        assert lines == source.splitlines()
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


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_copy_and_download_give_the_stored_file(awkward_page, awkward):
    archive, named = awkward
    for name in ("best", "file 0", "file 1", "file 2"):
        stored = archive.store.path(named[name].digest).read_bytes()
        with shared(awkward_page, f"#{named[name].id}") as page:
            page.get_by_role("button", name="Copy").click()
            expect(page.get_by_role("status")).to_have_text("Copied.")
            assert clipboard(page).encode() == stored
            with page.expect_download() as download:
                page.get_by_role("button", name="Download").click()
            assert download.value.suggested_filename == f"{named[name].id}.py"
            assert download.value.path().read_bytes() == stored
            assert not {"\0", "\x1b", "\u202e"} & set(page.text_content(".code"))


def test_copy_works_where_the_browser_offers_no_clipboard_object(awkward_page, awkward):
    with shared(awkward_page, f"#{awkward[1]['file 0'].id}") as page:
        page.evaluate("Object.defineProperty(navigator, 'clipboard', { configurable: true })")
        page.get_by_role("button", name="Copy").click()
        expect(page.get_by_role("status")).to_have_text("Copied.")
        page.evaluate("delete navigator.clipboard")
        assert clipboard(page) == synthetic.AWKWARD_SOURCES[0]


def test_copying_by_hand_keeps_blank_lines_and_takes_no_line_numbers(awkward_page, awkward):
    archive, named = awkward
    for name in ("best", "file 0"):
        with shared(awkward_page, f"#{named[name].id}") as page:
            page.locator(".code").select_text()
            page.keyboard.press("Control+C")
            source = archive.source(named[name]).replace("\xa0", " ")  # As Chromium does to any selection.
            assert clipboard(page) in (source, source.removesuffix("\n"))


def test_back_and_forward_return_to_the_same_place_and_focus(small_page, small):
    def place():
        return page.evaluate("[scrollY, document.activeElement.outerHTML]")

    def follow(link):
        link.scroll_into_view_if_needed()
        link.evaluate("(link) => { scrollBy(0, 33); link.focus({ preventScroll: true }) }")
        left = place()
        page.keyboard.press("Enter")
        page.wait_for_function("(left) => document.activeElement.outerHTML !== left", arg=left[1])
        return left

    with shared(small_page, "#knobs") as page:  # The section's own anchor must not pull the page back to it.
        places = [follow(page.locator(f"#failures a[href='#{small[1]['hostile'].id}']"))]
        places.append(follow(page.locator(".techniques a").last))
        places.append(follow(page.get_by_role("link", name="Candidates")))
        page.evaluate("scrollBy(0, -77)")
        last = place()
        assert len({scroll for scroll, _ in places}) == 3 and all(scroll for scroll, _ in places)
        for left in reversed(places):
            page.go_back()
            assert place() == left
        for left in (*places[1:], last):
            page.go_forward()
            assert place() == left


def test_a_short_id_opens_its_candidate_and_any_other_says_why_not(awkward_page, awkward):
    archive, named = awkward
    ids = [candidate.id for candidate in History(archive).candidates]
    alike = max(([id for id in ids if id[0] == first[0]] for first in ids), key=len)
    with shared(awkward_page, f"#{named['tuned'].id[:5]}/diff") as page:
        assert "THREADS = 512" in words(page, ".code .added")
        visit(page, "zz")
        assert words(page, "#candidate h1") == "This run has no candidate “zz”."
        page.evaluate("(anchor) => { location.hash = anchor }", alike[0][0])
        expect(page.locator("#candidate h1")).to_contain_text(f"{len(alike)} candidates have an id")
        expect(page.locator("#candidate a.id")).to_have_text(alike)


def test_the_winners_diff_against_its_seed(small_page):
    with shared(small_page) as page:
        page.get_by_text("The winner's diff against its seed").click()
        expect(page.locator(".code .removed")).to_contain_text(["THREADS = 256", "sum += x[i];"])
        expect(page.locator(".code .added")).to_contain_text(["THREADS = 512", "sum += __ldg(x + i);"])
        starts = "(signs) => signs.map((sign) => sign.getBoundingClientRect().x)"
        assert len(set(page.locator(".code .sign").evaluate_all(starts))) == 1


def test_the_knobs_panel_marks_the_winner_though_other_values_timed_faster(small_page, small):
    best = small[1]["best"]
    with shared(small_page, "#knobs") as page:
        values = [" ".join(value.split()) for value in page.locator("#knobs .heat").all_inner_texts()]
        assert values == ["1 80.50", "2 80.90", f"★ {best.knobs['LOADS']} 81.00"]
        expect(page.locator("#knobs .marked")).to_have_attribute("href", f"#{best.id}")
        expect(page.locator("#knobs .heat.screened")).to_contain_text("80.50")
        assert words(page, "#knobs h3").startswith(f"{best.id} best")


def test_the_table_filters_on_confirmed_and_shows_tokens_and_cost(awkward_page, awkward):
    archive, named = awkward
    tokens, cost = archive.store.rows("SELECT sum(input_tokens + output_tokens), sum(cost) FROM tickets")[0]
    with shared(awkward_page, "#candidates") as page:
        assert f"{tokens} tokens, ${cost:.4f}" in words(page, "#headline")
        page.select_option("#status", label="confirmed (4)")
        expect(page.locator("#list .id")).to_have_text(
            [named[n].id for n in ("close", "best", "tuned", "seed")]
        )
        assert "best mock-large 4 $0.0000 Read the tail" in words(page, "#list")
        page.select_option("#status", "")


def test_a_failure_shows_the_compilers_error(awkward_page):
    with shared(awkward_page, "#failures") as page:
        for name in ("tile", "lane"):
            assert synthetic.BUILD_LOG.format(name) in page.locator("#failures pre").all_inner_texts()
            assert f'cuda.cu(41): error: identifier "{name}" is undefined' in words(page, "#list")


@pytest.mark.parametrize(
    ("log", "error"),
    [
        ("Error building\n{}\nptxas fatal : aborted", "ptxas k.ptx, line 9; error   : Unknown modifier"),
        (
            "CompilationError: at 3:4:\n    y = z\n        ^\n{}\nat line 9: f()",
            "NameError('z is not defined')",
        ),
        ('File "submission.py", line 3\n    x = (\n        ^\n{}', "SyntaxError: '(' was never closed"),
        ("{}", "the program defines no function custom_kernel(data)"),
    ],
)
def test_the_error_is_found_in_each_compilers_log(small, log, error):
    assert cause(replace(small[1]["mute"], reason=log.format(error))) == error


def test_a_candidate_that_never_ran_counts_as_no_failure(awkward_page, awkward):
    with shared(awkward_page) as page:
        headline = words(page, "#headline")
        assert "8 of them not evaluated yet" in headline and "Found at evaluation 3 of 8." in headline
        assert "tuner 12 8 1 100%" in words(page, "#proposers")
        assert "fell off" in words(page, "#machine-faults") and "fell off" not in words(page, "#failures")
        draw_all(page)
        failed = "(chart) => chart.data.find((trace) => trace.name === 'failed').customdata"
        assert set(page.locator("#lineage-chart").evaluate(failed)) == {
            awkward[1][name].id for name in ("hostile", "mute", "tile", "lane")
        }


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        ("infra_error", "Nothing has been evaluated yet."),
        ("wrong", "No kernel has passed yet: 1 failed, and 1 is still to be evaluated."),
    ],
)
def test_no_kernel_is_called_incorrect_while_one_waits(opened, tmp_path, status, verdict):
    archive = synthetic.empty(tmp_path / "run")
    first, *_ = [archive.add(f"N = {number}", "seed", "seed.py") for number in (1, 2, 2)]
    archive.record(first, "screen", Result(status, "a reason"))
    with opened(archive) as page:
        assert words(page, ".verdict") == verdict and "evolve resume" in words(page, "#headline")


def test_nothing_is_hidden_sideways_on_a_phone(awkward_page, awkward):
    named, desktop = awkward[1], awkward_page.viewport_size
    awkward_page.set_viewport_size({"width": 375, "height": 700})
    with shared(awkward_page) as page:
        for chart in page.locator(".chart").all():
            chart.scroll_into_view_if_needed()
            expect(chart.locator(".main-svg").first).to_have_attribute("width", "347")
        assert hidden_sideways(page) == []
        assert page.get_attribute("#proposers td", "data-label") == "proposer"
        for name, tab in (("best", "seed"), ("hostile", "prompt"), ("file 1", "source"), ("tile", "diff")):
            visit(page, f"{named[name].id}/{tab}")
            assert hidden_sideways(page) == []
    page.set_viewport_size(desktop)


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
        verdict = "Nothing has been evaluated yet. 2 queued. evolve resume" if seeds else "has no candidates"
        assert verdict in words(page, "#headline")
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
        assert {step.id for step in run.best_lineage} < plotted(page, "#lineage-chart") and "of 450" in words(
            page, "#lineage-note"
        )
        assert hidden_sideways(page) == []
        centres = page.locator("#lineage-chart .scatterlayer .point").evaluate_all(
            """(points) => points.map((point) => point.getBoundingClientRect())
                .map((box) => [box.x + box.width / 2, box.y + box.height / 2])"""
        )
        assert len(centres) >= 400 and all(0 < x < 375 for x, _ in centres)
        assert min(math.dist(*pair) for pair in combinations(centres, 2)) > 23.5
        drawn = sorted(plotted(page, "#lineage-chart"))
        for id in random.Random(0).sample(drawn, 2):
            page.mouse.click(*point_at(page, "#lineage-chart", run.by_id[id]))
            expect(page.locator("#candidate h1")).to_contain_text(id)
            page.go_back()
        visit(page, f"{run.leader.id}/diff")
        expect(page.locator(".code .added").first).to_be_visible()
        assert hidden_sideways(page) == []
        visit(page, last := run.candidates[-1].id)
        assert f"evolve show --id {last}" in words(page, "#candidate")


@pytest.fixture(scope="module")
def altered(opened, tmp_path_factory):
    """The small run's page, with a lost program, an earlier candidate as the best, and two new origins."""
    archive, named = synthetic.small(tmp_path_factory.mktemp("runs") / "altered")
    synthetic.confirm(archive, named["lucky"], 79)
    for origin, time_us in (("annealer", 85), ("<b>paper</b>", 86)):
        child = archive.add(f"N = {time_us}", origin, "", named["seed"])
        named[origin] = synthetic.screen(archive, child, time_us)
    archive.store.path(named["tuned"].digest).unlink()
    with opened(archive, f"#{named['tuned'].id}") as page:
        yield page, named


def test_a_missing_program_costs_only_its_own_source(altered):
    page, named = altered
    with shared(page, f"#{named['tuned'].id}"):
        assert "is missing or has changed" in words(page, "#candidate")
        visit(page, named["best"].id)
        expect(page.locator(".code")).to_contain_text("__ldg")


def test_a_gain_is_dated_by_its_finding_not_its_confirmation(altered):
    with shared(altered[0]) as page:
        assert "Found at evaluation 4 of 8" in words(page, "#headline")
        page.wait_for_selector("#progress-chart[data-drawn]")
        line = "(chart) => chart.data.find((trace) => trace.name === 'confirmed best').x"
        assert page.locator("#progress-chart").evaluate(line) == [1, 2, 3, 4, 8]


def test_each_new_origin_gets_its_own_colour_legend_and_yield(altered):
    page, named = altered
    colours = """(chart) => chart.data.filter((trace) => trace.marker && trace.name !== "confirmed best")
        .map((trace) => [trace.customdata, trace.marker.color])"""
    with shared(page):
        for chart in ("#progress-chart", "#lineage-chart"):
            page.locator(chart).scroll_into_view_if_needed()
            page.wait_for_selector(f"{chart}[data-drawn]")
            assert {"annealer", "<b>paper</b>"} <= set(
                page.locator(f"{chart} .legendtext").all_text_contents()
            )
            drawn = {id: colour for ids, colour in page.locator(chart).evaluate(colours) for id in ids or ()}
            used = {drawn[named[name].id] for name in ("seed", "close", "best", "annealer", "<b>paper</b>")}
            assert len(used) == 5 and all(used)
        assert words(page, "#proposers").count("annealer 1 0 0 100% 1") == 2  # As a proposer and an operator.
        page.select_option("#origin", "annealer")
        expect(page.locator("#list .id")).to_have_text([named["annealer"].id])
        page.select_option("#origin", "")


def test_many_cases_get_a_row_each_under_what_tells_them_apart(opened, tmp_path):
    with opened(synthetic.of_a_user(tmp_path / "run", tmp_path / "ran")) as page:
        draw_all(page)
        ticks = page.locator("#sizes-chart .ytick").all_text_contents()
        assert len(set(ticks)) == 20 and ticks[0] == "batch=1, length=128"
        assert (
            "no gain over the reference" in (headline := words(page, "#headline")) and "GB/s" not in headline
        )
