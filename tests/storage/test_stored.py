"""What is on disk is defined in `evolve/storage`, and nowhere else."""

import ast
import dataclasses
import re
import typing

import msgspec
import pytest
from driving import ROOT
from synthetic import BRIEF, CARD, timed

from evolve.evaluator import protocol
from evolve.proposers import agent
from evolve.proposers.llm import client
from evolve.search import lessons
from evolve.storage import stored
from evolve.storage.store import COLUMNS

SQL = re.compile(
    r"\b(SELECT|INSERT (OR|INTO)|UPDATE \w+ SET|DELETE FROM|WHERE|(ORDER|GROUP) BY|JOIN|LIMIT [\d?]|PRAGMA"
    r"|BEGIN|ROLLBACK)\b"
)
IN_MEMORY = vars(protocol) | {"Reply": client.Reply, "Spending": agent.Spending, "Lesson": lessons.Lesson}
IN_MEMORY["OtherBaselines"] = stored.OtherBaselines  # It is its own form in memory.
IN_OTHER_TABLES = {"Result": {"machine", "assembly"}}
EXAMPLES = [
    timed(80.5, True, comparison=protocol.Comparison("faster", 90, 0.1, 0.01), counters={"L2": "3"}),
    protocol.Problem("mine", "gpu_mode", {"task.py": "a = 1"}, {"tests": [{"size": 1}]}, "2030-01-01T00:00Z"),
    timed(80.5, device_times=[("gemm", 60.0), ("norm", 20.0)]),
    agent.Spending(2, 30, 0.5),
    BRIEF,
    CARD,
]


def test_there_is_no_sql_outside_storage():
    found = {}
    for path in (ROOT / "evolve").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and SQL.search(node.value):
                found.setdefault(path.parent.name, []).append(f"{path.name}:{node.lineno}")
    assert found.pop("storage") and not found


@pytest.mark.parametrize("form", stored.Document.__subclasses__(), ids=lambda form: form.__name__)
def test_each_field_in_memory_is_stored(form):
    if (kind := IN_MEMORY[form.__name__]) is not form:
        fields = {each.name for each in dataclasses.fields(kind)} - IN_OTHER_TABLES.get(kind.__name__, set())
        assert fields == set(typing.get_type_hints(form)), "Add the field to evolve/storage/stored.py."
    assert isinstance(form.load(form.dump(form()), kind), kind)  # Each has a default, for older runs.


@pytest.mark.parametrize("table", COLUMNS)
def test_each_field_of_a_row_is_a_column(archive, table):
    assert set(COLUMNS[table]) == {row[1] for row in archive.store.rows(f"PRAGMA table_info({table})")}


@pytest.mark.parametrize("value", EXAMPLES, ids=lambda value: type(value).__name__)
def test_a_document_comes_back_whole_and_an_unknown_field_is_ignored(value):
    form = getattr(stored, type(value).__name__)
    data = form.dump(value)
    newer = data | {"added_later": 1} if isinstance(data, dict) else [*data, 1]
    assert dataclasses.asdict(form.load(newer, type(value))) == dataclasses.asdict(value)


def test_a_missing_field_gets_its_default():
    assert stored.Result.load({"status": "ok", "time_us": 3}, protocol.Result) == protocol.Result(
        "ok", None, 3
    )


def test_a_renamed_field_keeps_its_name_on_disk():
    renamed = dataclasses.make_dataclass("Renamed", [("new", int)])
    form = msgspec.defstruct(
        "Form", [("new", int, msgspec.field(default=0, name="old"))], bases=(stored.Document,)
    )
    assert form.dump(renamed(3)) == {"old": 3} and form.load({"old": 3}, renamed) == renamed(3)
