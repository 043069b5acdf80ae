"""The colouring of a program's source."""

import random

from evolve.report import highlight
from evolve.search import creation


def test_colouring_keeps_the_text_and_follows_the_language():
    source = "A = '''\nit's prose\n'''\nB = r\"\"\"\n/* a\nfor */\nint i;\n\"\"\"\nfor"
    expected = ["python", "string", "string", "python", "cuda", "comment", "cuda", "string", "python"]
    assert highlight.languages(source) == expected
    seed, chance = (creation.SEEDS / "vectorsum/cuda_collector.py").read_text(), random.Random(0)
    for _ in range(10):
        mangled = "".join(chance.choice([c] * 50 + ['"""', "/*", "\n", "\\"]) for c in seed[-1500:])
        for line, language in zip(mangled.split("\n"), highlight.languages(mangled), strict=True):
            assert "".join(text for _, text in highlight.spans(line, language)) == line
