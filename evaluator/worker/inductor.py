"""The code that `torch.compile` generated in a worker, cut down to what a reader of kernels wants."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ..ipc.calls import MAX_INDUCTOR_CHARACTERS
from ..protocol import Json

CLUTTER = re.compile(
    r"^@triton_heuristics\..*\n(?:(?!@triton_heuristics\.).*\n)*?\)\n"  # Settings for Inductor's own tuner.
    r"|^class Runner:.*\n(?:(?!class Runner:).*\n)*?(?= +def call)"
    r"|^(?:import|from) .*\n|^(?!def )\w+ = torch\..*\n|^triton_helpers\..*\n"
    r"|^ *(?:#(?!pragma)|del |assert_size_stride|assert_alignment|async_compile|stream\d+ =).*\n|^ *\n",
    re.MULTILINE,
)
BENCHMARK = re.compile(r"^(?:runner = |def get_args|def benchmark_compiled_module)", re.MULTILINE)


@contextlib.contextmanager
def watch(into: Json) -> Iterator[None]:
    """The graphs that are compiled inside the block, or else those from before it."""
    before = len(_files())
    yield
    with contextlib.suppress(OSError, TypeError, ValueError):
        files = _files()
        texts = (Path(file).read_text() for file in files[before:] or files)
        if graphs := [abridge(text) for text in texts if re.search(r"def call\((self, )?args\)", text)]:
            into["inductor"] = "\n".join(graphs)[:MAX_INDUCTOR_CHARACTERS]


def abridge(code: str) -> str:
    return CLUTTER.sub("", BENCHMARK.split(code)[0])


def _files() -> list[str]:
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return [module.__file__ for module in getattr(cache, "modules", ())]
