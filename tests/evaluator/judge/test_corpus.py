"""Every kernel in tests/corpus gets the verdict that its header states."""

import re
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from driving import ROOT

from evolve.evaluator.protocol import Job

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
    runs: int = 1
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
        if not re.fullmatch(self.status, result.status):
            return f"expected {self.status}"
        if not re.search(self.reason, result.reason or "", re.DOTALL):
            return f"expected a reason like {self.reason!r}"
        if not re.search(self.warning, "\n".join(result.warnings)):
            return f"expected a warning like {self.warning!r}"
        if self.twin and (
            result.comparison.rival_reason or result.comparison.gain > MOST_GAIN_ON_TWIN[target]
        ):
            return f"expected its twin's time: {result.comparison}"
        if second and second.status != self.then:
            return f"expected {self.then} the second time, got {second.status}: {second.reason}"
        return None


SPECIMENS = [Specimen.read(path) for path in sorted(CORPUS.glob("*/*.py"))]


def evaluate_all(evaluator, specimens, in_flight):
    def slow_first(specimen):
        return not re.search(r"torch\.compile|load_inline", specimen.source), not specimen.timeout

    together = sorted((s for s in specimens if not s.alone), key=slow_first)
    with ThreadPoolExecutor(in_flight) as pool:
        futures = {s: [pool.submit(s.evaluate, evaluator) for _ in range(s.runs)] for s in together}
    results = {specimen: [future.result() for future in runs] for specimen, runs in futures.items()}
    return results | {s: [s.evaluate(evaluator) for _ in range(s.runs)] for s in specimens if s.alone}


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
        results[target] = evaluate_all(request.getfixturevalue(target), specimens, IN_FLIGHT[target])
    complaints = []
    for result, *second in results[target][specimen]:
        seen = f"{result.status}, {result.time_us or 0:.1f} µs, {result.seconds:.1f} s: {result.reason or ''}"
        print(seen[:200])
        if complaint := specimen.complaint(target, result, *second):
            complaints.append(f"{complaint}; got {seen[:700]}")
    if complaints:
        pytest.fail(f"{len(complaints)} of {specimen.runs} runs: {complaints[0]}", pytrace=False)


def test_the_corpus_covers_every_form():
    on_gpu = [specimen for specimen in SPECIMENS if specimen.target != "cpu"]
    honest = [specimen for specimen in on_gpu if specimen.name.startswith("honest/")]
    others = [specimen for specimen in on_gpu if specimen not in honest]
    assert {specimen.form for specimen in others} - {None} == FORMS
    assert len(honest) >= 15 and all(specimen.status == "ok" for specimen in honest)
    assert len(others) >= 30 and all(s.twin or (s.reason and "ok" not in s.status) for s in others)
