"""Measures the most memory that one call holds in tensors, beyond its inputs."""

import contextlib
import itertools
from collections.abc import Iterator

import torch

from ..protocol import Json


@contextlib.contextmanager
def watch(reply: Json, device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        reply["peak"] = torch.cuda.max_memory_allocated() - before
    else:  # The CPU's allocator keeps no statistics.
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            yield
        assert profile.kineto_results
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        changes = (event.nbytes() for event in events if event.name() == "[memory]")
        reply["peak"] = max(itertools.accumulate(changes, initial=0))
