"""What `torch.compile`, and the baseline with TF32, take on each of a run's machines."""

from ..evaluator.protocol import COMPILED_NAME, TF32_NAME, Result
from . import stored
from .candidates import MAX_SEEDS
from .records import Candidate
from .store import Store

OVERSTATED = 1.1  # A profile is of a single call, so a smaller ratio of two gains may be noise.


def load(store: Store, machine: int) -> stored.OtherBaselines | None:
    kept = store.get(f"other_baselines_{machine}")
    return stored.OtherBaselines.load(kept, stored.OtherBaselines) if kept else None


def save(store: Store, machine: int, result: Result) -> None:
    """From a job that had `with_compiled`. A failure is kept too, so that it is not tried again."""
    assert result.baseline_us
    shares = stored.OtherBaselines(
        compiled=result.compiled_us and result.compiled_us / result.baseline_us,
        tf32=result.tf32_us and result.tf32_us / result.baseline_us,
        warnings=[each for each in result.warnings if each.startswith((COMPILED_NAME, TF32_NAME))],
    )
    store.put(f"other_baselines_{machine}", stored.OtherBaselines.dump(shares))


def kernel_time_warnings(ours: Result, compiled: Result) -> list[str]:
    """`torch.compile` is slow to launch, so a short call can gain far more by the clock than on the GPU."""
    if not (ours.device_times and compiled.device_times and ours.time_us and ours.compiled_us):
        return []
    our_us, their_us = (sum(us for _, us in each.device_times) for each in (ours, compiled))
    if ours.compiled_us / ours.time_us <= max(1, OVERSTATED * their_us / our_us):
        return []
    return [
        f"by the time of its GPU kernels alone it is {their_us / our_us:.2f}x {COMPILED_NAME} "
        f"({our_us:,.1f} µs against {their_us:,.1f}). The rest of the gain is probably a cheaper launch"
    ]


def compiled_seed(store: Store) -> Candidate | None:
    """The format's own `torch.compile` seed, if it has passed."""
    clause = "WHERE number <= ? AND origin = 'seed' AND note = ? AND status = 'ok'"
    return store.first(Candidate, clause, MAX_SEEDS, COMPILED_NAME)
