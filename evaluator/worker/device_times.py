"""How long each GPU kernel of one call takes, by torch's profiler, which sees those of libraries too."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from ..protocol import Json


def watched(kernel: Callable[[Any], Any], into: Json) -> Callable[[Any], Any]:
    """The profiler slows every later launch of this process, so this has to be its last call."""

    def run(data: Any) -> Any:
        with torch.autograd.profiler.profile(use_cpu=False, use_device="cuda", use_kineto=True) as profile:
            output = kernel(data)
        times: dict[str, float] = defaultdict(float)
        for event in profile.function_events:
            if event.device_type.name == "CUDA":
                times[event.name] += event.time_range.elapsed_us()
        into["device_times"] = sorted(times.items(), key=lambda each: -each[1])
        return output

    return run
