import contextlib

import pytest
from driving import ROOT
from endpoint import Endpoint, completion
from hypothesis import given, settings
from hypothesis import strategies as st

from evolve.programs.edits import apply_reply
from evolve.programs.replies import NoProgram, idea
from evolve.proposers.llm.client import Client

START, END = "# EVOLVE-BLOCK-START\n", "# EVOLVE-BLOCK-END\n"
HEAD = (
    '"""A sum."""\n\nimport torch\n\nLIMIT = 3\n\n\ndef checked(x):\n    assert x.numel()\n    return x\n\n\n'
)
BLOCK = """\
TILE = 1024  # knob: 512, 1024


def custom_kernel(data):
    x, out = data
    if x.is_cuda:
        x = checked(x)
    return x.sum()
"""
TAIL = "\n\ndef describe():\n    return LIMIT\n"
PARENT = HEAD + START + BLOCK + END + TAIL
OLD, NEW = "    return x.sum()", "    return x.double().sum()"
CHILD, NEW_BLOCK = PARENT.replace(OLD, NEW), BLOCK.replace(OLD, NEW)
DRAFT = PARENT.replace(OLD, "    return 0")
SEEDS = sorted(ROOT.glob("seeds/*/*.py"))


def edit(search, replace):
    return f"<<<<<<< SEARCH\n{search}\n=======\n{replace}\n>>>>>>> REPLACE\n"


def fence(code, label="python", bar="```"):
    return f"{bar}{label}\n{code}{bar}\n"


def indented(text, margin="    "):
    return "".join(margin + line if line.strip() else line for line in text.splitlines(keepends=True))


EDIT = edit(OLD, NEW)
GOOD = {
    "edit": EDIT,
    "edit, CRLF": EDIT.replace("\n", "\r\n"),
    "edit in prose": f"Idea: widen.\n\nHere:\n{EDIT}\nThat is all.",
    "edit in a fence": fence(EDIT, "diff"),
    "edit that closes its fence": "```\n" + EDIT.rstrip() + "```",
    "edit with fenced halves": edit(f"```python\n{OLD}\n```", f"```python\n{NEW}\n```"),
    "edit after a quotation": fence(BLOCK) + EDIT,
    "edit shifted left": edit(OLD.strip(), NEW.strip()),
    "edit shifted right": indented(EDIT),
    "edit with only its SEARCH shifted": edit(OLD.strip(), NEW),
    "edit with tabs": edit(f"\t\tx = checked(x)\n\t{OLD.strip()}", f"\t\tx = checked(x)\n\t{NEW.strip()}"),
    "edit with trailing spaces": EDIT.replace("SEARCH", "SEARCH ").replace(OLD, OLD + "  "),
    "edit with blank edges": edit(f"\n{OLD}\n", f"\n{NEW}\n"),
    "edit with a second divider": edit(OLD, NEW + "\n======="),
    "edit of part of a line": edit("x.sum()", "x.double().sum()"),
    "edit with the frame as context": edit(
        f"{OLD}\n{END}\ndef describe():", f"{NEW}\n{END}\ndef describe():"
    ),
    "edit of an edit": edit(OLD, "    return 0") + edit("    return 0", NEW),
    "edit after its form in prose": "I use <<<<<<< SEARCH and >>>>>>> REPLACE.\n" + EDIT,
    "file": fence(CHILD),
    "file, CRLF": fence(CHILD).replace("\n", "\r\n"),
    "file in prose": f"Sure! Use ```x``` like so.\n\n{fence(CHILD)}\nIt is faster.",
    **{f"file labelled {x!r}": fence(CHILD, x) for x in ("", "py", "Python3", "cuda", " python title=a.py")},
    "file in tildes": fence(CHILD, bar="~~~"),
    "file in four ticks": fence(CHILD, bar="````"),
    "file in a list": "1. The program:\n" + indented(fence(CHILD), "   "),
    "file opened after prose": "Here it is: " + fence(CHILD),
    "file closed on its last line": fence(CHILD.rstrip()),
    "file with no fence": CHILD,
    "file among fences": fence("pip install x\n", "bash") + fence(CHILD) + fence("print(custom_kernel(d))\n"),
    "file before its parent": fence(CHILD) + "It was:\n" + fence(PARENT),
    "file after a draft": fence(DRAFT) + "No, rather:\n" + fence(CHILD),
    "file before an excerpt": fence(CHILD) + "The change:\n" + fence(f"def custom_kernel(data):\n{NEW}\n"),
    "file with a new docstring": fence(CHILD.replace("A sum.", "A wider\nsum.")),
    "file with a respaced frame": fence(CHILD.replace("LIMIT = 3\n\n", "LIMIT=3  # Three. \n")),
    "file with an elided frame": fence("def checked(x):\n    ...  # unchanged\n" + START + NEW_BLOCK + END),
    "file with no markers": fence(HEAD + NEW_BLOCK + TAIL),
    "file with one marker": fence(CHILD.replace(END, "")),
    "block": fence(NEW_BLOCK),
    "block in markers": fence(START + NEW_BLOCK + END),
    "block with imports": fence("import torch\n\n" + NEW_BLOCK),
    "block with imports, in markers": fence("import torch\n" + START + NEW_BLOCK + END),
    "think": f"<think>\n{fence(DRAFT)}{edit(OLD, '    return 0')}</think>\n{EDIT}",
    "think with an open fence": f"<think>Say\n```python\nx = </think>{fence(CHILD)}",
    "think, unopened": f"Perhaps\n{edit(OLD, '    return 0')}no.</think>\n\n{fence(CHILD)}",
    "think, unclosed": f"<think>Hm.\n{edit(OLD, '    return 0')}Idea: widen.\n{EDIT}Done.",
    "think, unclosed, ending on code": f"<think>Hm.\n{fence(CHILD)}",
    "think, unclosed, after the answer": f"{fence(CHILD)}<think>Or\n{fence(DRAFT)}",
    "NUL, surrogate and BOM": "\ufeff" + fence(CHILD).replace("double", "dou\0ble") + "\ud83d",
}
BAD = {
    "empty": ("", "no program"),
    "prose": ("I cannot improve on this.", "no program"),
    "empty fence": (fence("\n"), "no program"),
    "unified diff": (fence(f"@@ -1 +1 @@\n def custom_kernel(data):\n-{OLD}\n+{NEW}\n", "diff"), "SEARCH"),
    "snippet": (fence(NEW + "\n"), "no `custom_kernel`"),
    "half a file with no fence": (CHILD.partition(NEW)[0], "no program"),
    "open fence": (fence(CHILD)[:-20], "never closed"),
    "open fence after an edit": ("```\n" + EDIT, "never closed"),
    "half an edit": (EDIT + EDIT[:30], "no >>>>>>> REPLACE"),
    "half a marker": (EDIT + "<<<<<<< SEA", "not part of a whole edit"),
    "edit with no head": (EDIT + EDIT.partition("\n")[2], "not part of a whole edit"),
    "edit with no divider": (EDIT.replace("=======\n", ""), "0 ======= lines"),
    "empty SEARCH": (edit("", NEW), "empty SEARCH"),
    "second edit misses": (EDIT + edit("nothing", "x"), "Edit 2 of 2 matches nothing"),
    "part of a number": (edit("TILE = 10", "TILE = 20"), "matches nothing"),
    "ambiguous": (edit("data", "pair"), "ambiguous.*lines 17, 18"),
    "edit of the frame": (EDIT + edit("LIMIT = 3", "LIMIT = 4"), "outside.*\nLIMIT = 4\n"),
    "edit that removes a marker": (edit(END, ""), "outside.*\n# EVOLVE-BLOCK-END\n"),
    "edit that adds a marker": (edit(OLD, f"{OLD}\n{END}x = 1"), "outside"),
    "file with a changed frame": (fence(CHILD.replace("LIMIT = 3", "LIMIT = 4")), "outside.*\nLIMIT = 4\n"),
    "file with a new import": (fence(CHILD.replace("torch\n", "torch\nimport os\n")), "\nimport os\n"),
    "file that drops a check": (fence(CHILD.replace("    assert x.numel()\n", "")), "removes.*\n +assert"),
    "no markers, changed head": (fence(HEAD.replace("= 3", "= 4") + BLOCK + TAIL), "\nLIMIT = 4\n"),
    "no markers, changed tail": (fence(HEAD + BLOCK + TAIL.replace("LIMIT", "9")), "\n    return 9\n"),
    "thoughts alone": (f"<think>{fence(DRAFT)}</think>", "no program"),
    "thoughts that break off": (f"<think>\n{fence(DRAFT)}But wait, the", "inside its <think>"),
}


@pytest.fixture(scope="module")
def served():
    """A reply's way to the child, by a real endpoint."""
    with Endpoint(str) as endpoint:
        client = Client(endpoint.url, None)

        def child(text, finish_reason="stop"):
            endpoint.answer = lambda prompt: completion(text, finish_reason)
            reply = client.complete("scripted", "Improve it.")
            return apply_reply(PARENT, reply.text, reply.cut_short)

        yield child


@pytest.mark.parametrize("form", GOOD)
def test_a_reply_as_models_write_it_gives_the_child(served, form):
    assert served(GOOD[form]) == apply_reply(PARENT, GOOD[form]) == CHILD


@pytest.mark.parametrize("form", BAD)
def test_a_reply_of_no_use_says_how_to_repair_it(served, form):
    reply, message = BAD[form]
    with pytest.raises(NoProgram, match=message):
        served(reply)


@pytest.mark.parametrize("reply", [EDIT, fence(CHILD), CHILD[:-9], None])
def test_a_reply_cut_short_gives_nothing_however_whole_it_looks(served, reply):
    with pytest.raises(NoProgram, match="cut short"):
        served(reply, "length")


@pytest.mark.parametrize(
    "reply", [fence(CHILD), fence(edit(OLD, "    return 0") + edit("    return 0", NEW))]
)
def test_no_prefix_of_a_fence_gives_half_a_child_even_where_nobody_says_it_was_cut(reply):
    for length in range(len(reply) - 1):
        with pytest.raises(NoProgram):
            apply_reply(PARENT, reply[:length])


def test_an_edit_that_misses_shows_the_nearest_lines():
    with pytest.raises(NoProgram) as refusal:
        apply_reply(PARENT, edit("    if x.is_cpu:\n        x = checked(y)", "    pass"))
    nearest = str(refusal.value).partition("nearest lines")[2]
    assert "    if x.is_cuda:\n        x = checked(x)" in nearest
    assert "import torch" not in nearest


def test_a_shifted_edit_keeps_its_own_nesting():
    child = apply_reply(PARENT, edit("x = checked(x)", "for _ in x:\n    x = checked(x)"))
    assert "        for _ in x:\n            x = checked(x)\n" in child


NESTED = "def f(x):\n    if x:\n        y = g(x)\n        return y\n    return 0\n"


@pytest.mark.parametrize("shift", [-4, -2, 0, 2, 4, 8])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        return y\n    return 0", "    return y + 1"),
        ("        return y\n    return 0", "    z = y\n    return z"),
        ("        return y\n    return 0", "        return -y"),
        ("        return y", "    return y"),
        ("    return 0", "        h(y)\n    return 1"),
        ("    return 0", "        return 0"),
        ("    return 0", "    for y in x:\n        h(y)"),
    ],
)
def test_a_shifted_edit_may_leave_or_enter_a_block(old, new, shift):
    shifted = ("\n".join(" " * shift + line[max(-shift, 0) :] for line in x.split("\n")) for x in (old, new))
    assert apply_reply(NESTED, edit(*shifted)) == NESTED.replace(old, new)


@pytest.mark.parametrize(
    "search", ["return y\n    return 0", "    return y\nreturn 0", "\t\treturn y\n\treturn 0"]
)
def test_a_replacement_that_fits_the_program_stays_where_only_its_search_is_shifted(search):
    new = "        return -y\n    return 1"
    assert apply_reply(NESTED, edit(search, new)) == NESTED.partition("        return y")[0] + new + "\n"


def test_an_edit_whose_first_line_was_trimmed_keeps_its_other_lines_in_place():
    child = apply_reply(NESTED, edit("y = g(x)\n        return y", "y = h(x)\n        return y\n    h(0)"))
    assert child == NESTED.replace("g(x)", "h(x)").replace("    return 0", "    h(0)\n    return 0")


@pytest.mark.parametrize(
    ("parent", "reply", "words"),
    [
        (" " * 1000 + "a\n", edit("a", "b"), "too deeply"),
        (START + " " * 1000 + "a\n" + END, fence("b\n"), "indented by over"),
        ((START + END) * 101, fence("b\n"), "over 100 EVOLVE-BLOCKs"),
        (PARENT + "\n" * 100_000, EDIT, "over 100,000 lines"),
        (PARENT + "#" * 1_000_000, EDIT * 100, "too many"),
    ],
    ids=["margin", "block's margin", "blocks", "lines", "characters"],
)
def test_what_would_take_long_to_edit_is_refused(parent, reply, words):
    with pytest.raises(NoProgram, match=words):
        apply_reply(parent, reply)


def test_a_knob_found_without_its_comment_keeps_it():
    child = apply_reply(PARENT, edit("TILE = 1024", "TILE = 512\nWARPS = 4"))
    assert "\nTILE = 512  # knob: 512, 1024\nWARPS = 4\n" in child


def test_a_line_that_is_also_in_the_frame_or_at_another_depth_is_not_ambiguous():
    parent = f"f()\n{START}if a:\n    f()\n    g()\ng()\n{END}"
    child = apply_reply(parent, edit("f()", "h()") + edit("g()", "k()"))
    assert child == f"f()\n{START}if a:\n    h()\n    g()\nk()\n{END}"


def two_blocks(a, b):
    return f"import os\n{START}a = {a}\n{END}def f():\n    {START}    return {b}\n    {END}f()\n"


@pytest.mark.parametrize(
    "reply",
    [
        edit("a = 1", "a = 3") + edit("return 2", "return 4"),
        fence(two_blocks(3, 4)),
        fence(f"{START}a = 3\n{END}") + "and\n" + fence(f"{START}return 4\n{END}"),
        fence("import os\na = 3\ndef f():\n    return 4\nf()\n"),
    ],
)
def test_several_blocks(reply):
    assert apply_reply(two_blocks(1, 2), reply) == two_blocks(3, 4)


def test_one_block_for_two_is_refused():
    with pytest.raises(NoProgram, match="has 2 EVOLVE-BLOCKs"):
        apply_reply(two_blocks(1, 2), fence("a = 3\n"))


def test_without_markers_or_a_parent_everything_may_change():
    parent = HEAD + BLOCK
    assert apply_reply(parent, edit("LIMIT = 3", "LIMIT = 4")) == parent.replace("= 3", "= 4")
    assert apply_reply(parent, fence(NEW_BLOCK)) == NEW_BLOCK
    assert apply_reply("", fence(CHILD)) == CHILD
    with pytest.raises(NoProgram, match="whole program"):
        apply_reply("", EDIT)


def test_a_program_in_instalments_is_put_together():
    parts = [
        "import torch",
        "def add(x):\n    return torch.sum(x)",
        "def custom_kernel(d):\n    return add(d)",
    ]
    reply = "Then:\n".join(fence(part + "\n") for part in ["unused = 1", *parts])
    assert apply_reply("", reply) == apply_reply(HEAD + BLOCK, reply) == "\n\n\n".join(parts) + "\n"


@pytest.mark.parametrize(
    "line", ['s = "</think>"', "# <think>", '"""\n```python\nf()\n```\n"""', "# ======="]
)
def test_code_that_looks_like_markup_stays(line):
    child = CHILD.replace("TILE", line + "\nTILE")
    assert apply_reply(PARENT, fence(child)) == child
    assert apply_reply(CHILD, edit(START.strip(), START + line)) == child


@pytest.mark.parametrize("seed", SEEDS, ids=lambda path: path.stem)
def test_every_seed_comes_back_from_its_file_and_from_its_block(seed):
    parent = seed.read_text()
    child = parent.replace("def custom_kernel(", "WIDE = 1\ndef custom_kernel(")
    block = child.partition(START)[2].partition(END)[0]
    assert apply_reply(parent, fence(child)) == child
    for reply in (block, child.replace(START, "").replace(END, "")):
        assert apply_reply(parent, fence(reply)).split() == child.split()


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"Idea: Use wide loads. Two of them.\r\n{EDIT}", "Use wide loads. Two of them."),
        ("Sure thing.\n\n**Idea:** one launch", "one launch"),
        ("## Idea\n\nOne launch.", "One launch."),
        ("<think>Idea: no</think>Idea: yes\0\x1b\ud800", "yes \ufffd"),
        (f"# A plan\n{fence('# Idea: no')[:-4]}\n```\nIt loads 2.5x more. Then adds.", "It loads 2.5x more."),
        ("Idea: cut short\n```python\nx =", "cut short"),
        ("Idea: " + "a" * 999, "a" * 197 + "..."),
        *[(reply, "") for reply in ("", EDIT, fence(CHILD), CHILD, "<think>Let me see")],
    ],
)
def test_the_idea(reply, expected):
    assert idea(reply) == expected


UNITS = [
    " ",
    "\n",
    "`",
    "~",
    ".~~~" * 100_000 + "`\n",
    "<",
    "a",
    ":",
    "#",
    "a\n",
    "a. ",
    "```\n",
    "```a\n",
    "<think>",
    "</think>",
    "idea",
    START,
]


@pytest.mark.parametrize(
    "unit",
    [*UNITS, "\0", "\ud800", '"""', "import a", "a = 1\n", "a" * 199 + "\n", EDIT],
    ids=lambda unit: ascii(unit[:20]),
)
def test_two_megabytes_of_anything_end_in_a_child_or_a_short_message(unit):
    """A pattern that backtracks, or a loop in a loop, would take hours here."""
    flood = unit * (2_000_000 // len(unit))
    for reply in (flood, fence(flood + "\n"), edit(flood, "x")):
        assert len(idea(reply)) <= 200
        try:
            assert apply_reply(PARENT, reply).startswith(HEAD)
        except NoProgram as refusal:
            assert len(str(refusal)) < 10_000


def test_many_edits_of_a_huge_program_are_refused():
    with pytest.raises(NoProgram, match="too many"):
        apply_reply(PARENT + "\n" * 50_000, EDIT * 100)


MARKUP = [
    "<<<<<<< SEARCH",
    "=======",
    ">>>>>>> REPLACE",
    "```",
    "```python",
    "<think>",
    "</think>",
    "\r",
    "\0",
]
soup = st.lists(st.sampled_from(PARENT.split("\n") + MARKUP) | st.text(max_size=5), max_size=8).map("\n".join)
excerpts = st.builds(
    lambda at, n: "\n".join(PARENT.split("\n")[at : at + n]), st.integers(0, 26), st.integers(1, 4)
)
replies = st.one_of(
    soup,
    st.builds(edit, excerpts, soup),
    st.builds(lambda old, new: fence(PARENT.replace(old, new, 1)), excerpts, soup),
    st.builds(lambda new: fence(f"{new}\n{BLOCK}"), soup),
)


@settings(max_examples=400)
@given(replies)
def test_no_reply_changes_the_frame(reply):
    assert "\n" not in idea(reply)
    with contextlib.suppress(NoProgram):
        child = apply_reply(PARENT, reply)
        assert child.startswith(HEAD + START)
        assert child.endswith(END + TAIL)
        assert child.count(END) == 1
        assert "\0" not in child


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=12), st.data(), st.sampled_from(["\n", "\r\n", " \n"])
)
def test_an_edit_lands_whatever_its_shift_and_its_line_ends(depths, data, line_end):
    lines = [f"{'    ' * depth}v{i} = 0" for i, depth in enumerate(depths)]
    start = data.draw(st.integers(0, len(lines) - 1))
    old = lines[start : data.draw(st.integers(start + 1, len(lines)))]
    shift = data.draw(st.integers(-4 * min(depths), 8))
    search = "\n".join(" " * shift + line[max(-shift, 0) :] for line in old)
    reply = edit(search, search.replace("= 0", "= 1")).replace("\n", line_end)
    child = apply_reply("\n".join(lines), reply).split("\n")
    assert [line.rstrip() for line in child] == [x.replace("= 0", "= 1") if x in old else x for x in lines]


def test_a_task_can_name_its_own_entry_point():
    parent, child = (f"def swiglu(a, b):\n    return {body}\n" for body in ("a * b", "b * a"))
    usage = fence("for size in (1, 16, 256, 4096):\n    print(size, swiglu(make(size), make(size)))\n")
    for reply in (child, fence(child) + usage):
        assert apply_reply(parent, reply, entry_points=["swiglu"]) == child
    with pytest.raises(NoProgram, match="no `swiglu`"):
        apply_reply(parent, fence("x = 1\n"), entry_points=["swiglu"])
