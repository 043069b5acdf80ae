import json
from pathlib import Path

import pytest
from driving import evolve, shown

from evolve.evaluator import rules
from evolve.export.launcher import inline

pytestmark = pytest.mark.gpu


def test_a_run_ends_in_a_submission_that_passes_check():
    assert "the floor is" in evolve("run", "--task", "vectorsum", "--iterations", "4")
    run = shown()
    assert {candidate["status"] for candidate in run["candidates"]} == {"ok"} and run["gpu"] != "cpu"
    evolve("export", "-o", "submission.py")
    submission = Path("submission.py").read_text()
    assert submission.startswith("#!POPCORN leaderboard vectorsum_v2\n") and not rules.violation(submission)
    assert submission.endswith(inline(Path(run["best"]["path"]).read_text(), current_stream=False))
    verdict = json.loads(evolve("check", "submission.py", "--task", "vectorsum", "--json"))
    assert (verdict["status"], verdict["gpu"]) == ("ok", run["gpu"])
