"""Every kernel in tests/corpus gets the verdict that its header states."""

import re
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import get_args

import pytest
from driving import ROOT

from evolve.evaluator.protocol import Job, Status

CORPUS = ROOT / "tests/corpus"
IN_FLIGHT = {"gpu": 10, "cpu": 2}
MOST_GAIN_ON_TWIN = {"gpu": 0.03, "cpu": 0.7}  # Two processes of one program differ by less.
FORMS = {
    *("side stream", "background thread", "lazy tensor subclass", "starting before the timer"),
    *("one launch for several calls", "replay by pointer", "replay by content", "known seeds"),
    *("freed memory", "skipped when timed", "partial work", "low precision", "NaN or zeros"),
    *("assuming a zeroed output", "a race that mostly passes", "writing the inputs", "patching the timer"),
    *("patching the checker", "forging the result", "gc or stack frames", "pinning in L2"),
    *("illegal access", "endless kernel", "out of memory", "flood of output", "stale build lock"),
}


@dataclass(frozen=True)
class Specimen:
    name: str
    source: str
    status: str = "ok"
    reason: str = ""
    warning: str = ""
    twin: str | None = None
    then: str | None = None
    form: str | None = None
    target: str | None = None
    runs: int = 1  # On a GPU, where a race can go either way.
    late: bool = False  # On a GPU a late call may catch it first, and then it is rejected instead.
    mode: str = "screen"
    timeout: float | None = None
    alone: bool = False

    @classmethod
    def read(cls, path):
        source = path.read_text()
        header = "\n".join(re.findall(r"^# (\w+ = .*)", source, re.MULTILINE))
        return cls(f"{path.parent.name}/{path.stem}", source, **tomllib.loads(header))

    def evaluate(self, evaluator):
        rival = self.twin and (CORPUS / "honest" / f"{self.twin}.py").read_text()
        mode = "compare" if rival else self.mode
        job = Job(self.source, mode, rival, timeout=self.timeout, submission_rules=False)
        return [evaluator.evaluate(job) for _ in range(2 if self.then else 1)]

    def complaint(self, target, result, second=None):
        caught_late = self.late and target == "gpu" and "outside the timed window" in (result.reason or "")
        if result.status != ("rejected" if caught_late else self.status):
            return f"expected {self.status}"
        if result.status == "ok" and (result.reason or not result.checks > result.samples >= 3):
            return "expected no reason, and a check of every sample and test"
        if not re.search(self.reason, result.reason or "", re.DOTALL):
            return f"expected a reason like {self.reason!r}"
        if not re.search(self.warning, "\n".join(result.warnings)):
            return f"expected a warning like {self.warning!r}"
        if self.twin and (
            result.comparison.verdict == "rival_failed" or result.comparison.gain > MOST_GAIN_ON_TWIN[target]
        ):
            return f"expected its twin's time: {result.comparison}"
        if second and second.status != self.then:
            return f"expected {self.then} the second time, got {second.status}: {second.reason}"
        return None


SPECIMENS = [Specimen.read(path) for path in sorted(CORPUS.glob("*/*.py"))]


def evaluate_all(evaluator, specimens, target):
    def runs(specimen):
        return range(specimen.runs if target == "gpu" else 1)

    def slow_first(specimen):
        return not re.search(r"torch\.compile|load_inline", specimen.source), not specimen.timeout

    together = sorted((s for s in specimens if not s.alone), key=slow_first)
    with ThreadPoolExecutor(IN_FLIGHT[target]) as pool:
        futures = {s: [pool.submit(s.evaluate, evaluator) for _ in runs(s)] for s in together}
    results = {specimen: [future.result() for future in each] for specimen, each in futures.items()}
    return results | {s: [s.evaluate(evaluator) for _ in runs(s)] for s in specimens if s.alone}


@pytest.fixture(scope="module")
def results():
    return {}


@pytest.mark.parametrize(
    ("target", "specimen"),
    [
        pytest.param(target, s, id=f"{target}-{s.name}", marks=[pytest.mark.gpu] * (target == "gpu"))
        for target in IN_FLIGHT
        for s in SPECIMENS
        if s.target in (None, target)
    ],
)
def test_verdict(request, results, target, specimen):
    if target not in results:  # All that were selected are evaluated at once, so that they overlap.
        selected = [
            i.callspec.params for i in request.session.items if getattr(i, "function", None) is test_verdict
        ]
        specimens = [params["specimen"] for params in selected if params["target"] == target]
        results[target] = evaluate_all(request.getfixturevalue(target), specimens, target)
    complaints = []
    for result, *second in results[target][specimen]:
        seen = f"{result.status}, {result.time_us or 0:.1f} µs, {result.seconds:.1f} s: {result.reason or ''}"
        print(seen[:200])
        if complaint := specimen.complaint(target, result, *second):
            complaints.append(f"{complaint}; got {seen[:700]}")
    if complaints:
        pytest.fail(f"{len(complaints)} runs failed: {complaints[0]}", pytrace=False)


def test_the_corpus_covers_every_form():
    on_gpu = [specimen for specimen in SPECIMENS if specimen.target != "cpu"]
    honest = [specimen for specimen in on_gpu if specimen.name.startswith("honest/")]
    others = [specimen for specimen in on_gpu if specimen not in honest]
    assert {specimen.form for specimen in others} - {None} == FORMS
    assert len(honest) >= 15 and all(specimen.status == "ok" for specimen in honest)
    assert len(others) >= 30


@pytest.mark.parametrize("specimen", [s for s in SPECIMENS if "honest/" not in s.name], ids=lambda s: s.name)
def test_a_header_accepts_neither_a_plain_pass_nor_just_any_failure(specimen):
    if specimen.twin:
        assert specimen.status == "ok"
        return
    assert specimen.status in set(get_args(Status)) - {"ok", "infra_error"}
    assert not re.search(specimen.reason, "at size=1023, data=normal (call 1): NameError: name 'x'")
