"""Finds a program's knobs, the constants with choices in a comment, and the faults of near misses."""

import ast
import contextlib
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Value = bool | int | float | str | None

MAX_KNOBS = 100
MAX_CHOICES_LENGTH = 100_000  # Characters, over all knobs.
MAX_BITS = 256  # Of an integer.
EXAMPLE = "`SIZE = 128  # knob: 64, 128, 256`"
LABEL = re.compile(r"\bknobs?[ \t]*+[:=]", re.IGNORECASE)
LABEL_WITHOUT_COLON = re.compile(
    r"#[ \t]*+knobs?\b(?=[ \t]*+(?:[-\d\"'\[({]|True|False|None|$))", re.IGNORECASE
)
KNOB_COMMENT = re.compile(r"(?:#|//|/\*)[ \t]*+knobs?[ \t]*+[:=]", re.IGNORECASE)  # In Python or in C.
WORD = re.compile(r"""#.*|"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|[^\s|;]++""")
# There is no `-`, `/` or `|`, since `64-256`, `64/128` and `64|128` are seldom meant as arithmetic.
ARITHMETIC: dict[type[ast.operator], Callable[[int, int], object]] = {
    ast.LShift: operator.lshift,
    ast.Pow: operator.pow,
    ast.Mult: operator.mul,
}


@dataclass(frozen=True)
class Knob:
    value: Value
    choices: tuple[Value, ...]  # The value is among them.


@dataclass
class Declarations:
    knobs: dict[str, Knob] = field(default_factory=dict)
    expressions: dict[str, ast.expr] = field(default_factory=dict)  # What gives each knob its value.
    written: dict[str, list[str]] = field(default_factory=dict)  # The words of the choices, readable or not.
    faults: dict[int, str] = field(default_factory=dict)  # By line, from 1.


class NoKnob(Exception):
    """The message says why, and what to write."""


def find(tree: ast.Module, lines: list[str], comments: Mapping[int, int]) -> Declarations:
    """`comments` has the column at which a comment starts, by line."""
    found, labelled = Declarations(), dict[int, str]()
    for number, line in enumerate(lines, 1):
        if "knob" not in line.lower():
            continue
        column = comments.get(number, len(line))
        code, comment = line[:column], line[column:].rstrip()
        if label := LABEL.search(comment) or LABEL_WITHOUT_COLON.search(comment):
            choices = comment[label.end() :]
            if code.strip() or re.search(r"[\d\"']|True|False|None", choices):  # Or else it is a heading.
                labelled[number] = choices
        elif KNOB_COMMENT.search(code):
            found.faults[number] = (
                f"this knob is inside a string. Declare it in Python, as in {EXAMPLE}, and format it in."
            )
    for number in list(labelled)[MAX_KNOBS:]:
        found.faults[number] = f"only the first {MAX_KNOBS} knobs are read. Declare fewer."
        del labelled[number]
    if labelled:
        _declare(found, labelled, _assignments(tree))
    return found


def _declare(
    found: Declarations, labelled: Mapping[int, str], assignments: Mapping[int, tuple[str, ast.expr]]
) -> None:
    uses = Counter(assignments[number][0] for number in labelled if number in assignments)
    room = MAX_CHOICES_LENGTH
    for number, text in labelled.items():
        try:
            if len(text) > room:
                raise NoKnob(f"the choices take over {MAX_CHOICES_LENGTH:,} characters in all. List fewer.")
            room -= len(text)
            if number not in assignments:
                raise NoKnob(f"a knob's comment has to follow one assignment to one name, as in {EXAMPLE}.")
            name, expression = assignments[number]
            found.written[name] = text.split()
            if uses[name] > 1:
                raise NoKnob(f"{uses[name]} knobs are named {name[:60]}. Give each a name of its own.")
            value, choices = _value(expression), _choices(text)
        except NoKnob as fault:
            found.faults[number] = str(fault)
            continue
        found.knobs[name] = Knob(value, tuple(dict.fromkeys([*choices, value])))
        found.expressions[name] = expression
        if not choices:
            found.faults[number] = f"this knob has no choices. List them on the same line, as in {EXAMPLE}."


def _assignments(tree: ast.Module) -> dict[int, tuple[str, ast.expr]]:
    """The name and the expression, for each line on which exactly one assignment ends."""
    by_line = defaultdict[int, list[ast.Assign | ast.AnnAssign]](list)
    pending: list[ast.AST] = [tree]
    while pending:
        if isinstance(statement := pending.pop(), ast.Assign | ast.AnnAssign):
            by_line[statement.end_lineno or statement.lineno].append(statement)
        elif not isinstance(statement, ast.expr):
            pending += ast.iter_child_nodes(statement)
    found = {}
    for number, (node, *others) in by_line.items():
        match node.targets if isinstance(node, ast.Assign) else [node.target]:
            case [ast.Name(name) | ast.Attribute(ast.Name("self"), name)] if node.value and not others:
                found[number] = name, node.value
    return found


def _value(expression: ast.expr) -> Value:
    try:
        return _constant(expression)
    except (ValueError, RecursionError):
        raise NoKnob(
            f"a knob's value has to be a number, a string, True, False or None, as in {EXAMPLE}."
        ) from None


def _choices(text: str) -> list[Value]:
    """Between commas or, where there is none, between spaces or bars. Brackets may enclose them."""
    words = [word for word in WORD.findall(text) if not word.startswith("#")]
    has_commas = any("," in word for word in words if word[0] not in "\"'")
    for spelling in [text] if has_commas else [", ".join(words), text]:
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            match ast.parse(f"[{spelling}\n]", mode="eval").body:
                case ast.List([ast.List(items) | ast.Tuple(items) | ast.Set(items)]) | ast.List(items):
                    return [_constant(item) for item in items]
    raise NoKnob(
        f"the choices cannot be read. List numbers, quoted strings, True, False or None, as in {EXAMPLE}."
    )


def _constant(node: ast.expr) -> Value:
    """A literal, or a little arithmetic on small integers. Raises ValueError for anything else."""
    value: object = ...
    match node:
        case ast.Constant():
            value = node.value
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            if isinstance(number := _constant(operand), int | float):
                value = -number if isinstance(sign, ast.USub) else number
        case ast.BinOp(left, operation, right) if type(operation) in ARITHMETIC:
            a, b = _constant(left), _constant(right)
            largest = math.inf if isinstance(operation, ast.Mult) else MAX_BITS
            if isinstance(a, int) and isinstance(b, int) and 0 <= b <= largest:
                value = ARITHMETIC[type(operation)](a, b)
    too_large = isinstance(value, int) and value.bit_length() > MAX_BITS
    if too_large or (isinstance(value, float) and not math.isfinite(value)) or not isinstance(value, Value):
        raise ValueError("not a constant")
    return value
