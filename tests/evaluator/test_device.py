"""Finding a card and noticing its troubles, with a stand-in for NVML."""

import contextlib
from types import SimpleNamespace

import pynvml
import pytest

from evolve.evaluator import device
from evolve.evaluator.device import Card
from evolve.evaluator.judge import calibration, evaluation, interleaved_timing, stats
from evolve.evaluator.judge.gpu_lock import GpuLock
from evolve.evaluator.judge.worker_handle import Sample
from evolve.evaluator.protocol import Fault, Machine, UsageError

H100, L40 = Card("NVIDIA H100 80GB HBM3", "GPU-aaaa"), Card("NVIDIA L40S", "GPU-bbbb")
HOT, POWER_CAP = 0x40, 0x4


@pytest.fixture
def nvml(monkeypatch):
    state = SimpleNamespace(cards=[L40, H100], throttles=[], processes=2, load=0)
    answers = {
        "Init": lambda: None,
        "DeviceGetCount": lambda: len(state.cards),
        "DeviceGetHandleByIndex": lambda index: state.cards[index],
        "DeviceGetHandleByUUID": lambda uuid: uuid,
        "DeviceGetName": lambda card: card.name,
        "DeviceGetUUID": lambda card: card.uuid,
        "DeviceGetCudaComputeCapability": lambda uuid: (13, 1),
        "DeviceGetCurrentClocksThrottleReasons": lambda _: state.throttles.pop(0) if state.throttles else 0,
        "DeviceGetComputeRunningProcesses": lambda _: [None] * state.processes,
        "DeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=state.load),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    return state


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (H100.name, "h100"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("CPU", "cpu"),
    ],
)
def test_short_names(name, short):
    assert Card(name, "").short_name == short


def test_a_card_is_found_by_name_in_any_case(nvml):
    assert [device.find(name) for name in ("auto", "H100", "h100 80gb", "CPU")] == [
        L40,
        H100,
        H100,
        device.CPU,
    ]


def test_a_card_that_is_not_there_is_an_error_that_says_what_is(nvml):
    with pytest.raises(UsageError, match="found NVIDIA L40S, NVIDIA H100"):
        device.find("l4")
    nvml.cards = []
    assert device.find("auto") == device.CPU
    with pytest.raises(UsageError, match="--gpu cpu"):
        device.find("h100")


def test_compute_capability_comes_from_the_gpu_if_it_is_here_and_else_from_its_name(nvml):
    nvml.cards = [Card("NVIDIA X900", "GPU-cccc"), H100]
    assert device.capability("x900") == device.capability("h100") == (13, 1)
    typed = ["t4", "A100_80GB", "NVIDIA L40S", "rtx-5090", "RTX 5090", "h1000", ""]
    assert list(map(device.capability, typed)) == [(7, 5), (8, 0), (8, 9), (12, 0), (12, 0), None, None]


@pytest.mark.parametrize(
    ("selection", "seen"), [("1", [H100]), ("GPU-a, 0", [H100, L40]), ("", []), ("-1", [])]
)
def test_cuda_visible_devices_is_obeyed(nvml, monkeypatch, selection, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert device.cards() == seen


@pytest.fixture
def mixed(nvml):
    nvml.cards = [Card(H100.name, "GPU-0"), L40, Card(H100.name, "GPU-2"), Card(H100.name, "GPU-3")]


@pytest.mark.parametrize(
    ("arguments", "in_view", "keys"),
    [
        (["auto"], None, ["GPU-0"]),
        (["auto", 3], None, ["GPU-0", "GPU-2", "GPU-3"]),
        (["h100", 2, None, "GPU-3"], None, ["GPU-3", "GPU-0"]),
        (["h100", 2, None, "GPU-0"], "3,2", ["GPU-3", "GPU-2"]),
        (["auto", None, (1,)], None, [L40.uuid]),
        (["auto", None, (0, 2), "GPU-0"], "2,3,0", ["GPU-0", "GPU-2"]),
        (["cpu", 3], None, ["cpu", "cpu-1", "cpu-2"]),
    ],
)
def test_workers_get_cards_of_one_kind_among_those_in_view(mixed, monkeypatch, arguments, in_view, keys):
    if in_view:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", in_view)
    assert [card.key for card in device.select(*arguments)] == keys


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["h100", 4], "this machine shows 3 h100"),
        (["h100", 2, (0,)], "--devices names 1 h100"),
        (["auto", None, (0, 1)], "one kind of GPU, here 'h100'.*1: NVIDIA L40S"),
        (["l40s", None, (0,)], "one kind of GPU"),
        (["auto", None, (4,)], "no device 4"),
        (["cpu", None, (0,)], "Use --workers"),
    ],
)
def test_workers_that_cannot_be_had(mixed, arguments, words):
    with pytest.raises(UsageError, match=words):
        device.select(*arguments)


def test_load_from_another_process_is_seen(nvml):
    assert evaluation._foreign_load(H100) == 0
    nvml.load = 90
    assert evaluation._foreign_load(H100) == 90


def test_a_timeout_is_the_machines_fault_only_while_another_process_keeps_the_gpu_busy(nvml):
    timeout = Fault("timeout", "not done after 5 s")
    with contextlib.closing(GpuLock("test-gpu")) as lock:
        evaluation._blame_busy_gpu(H100, lock, timeout)
        nvml.load = 90
        with pytest.raises(Fault, match="90% busy: not done after 5 s") as fault:
            evaluation._blame_busy_gpu(H100, lock, timeout)
    assert fault.value.status == "infra_error"


def test_a_gpu_is_idle_only_if_nvml_says_so(nvml, monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    assert device.is_idle(H100)
    nvml.load = 1
    assert not device.is_idle(H100)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)
    assert not device.is_idle(H100) and device.is_idle(device.CPU)


def timed_calls(overheads_us=(900,), us=75):
    """Times a scripted program for each overhead, for three samples, and counts the timed calls."""
    styles = []

    class Scripted:
        source = "a candidate"

        def __init__(self, overhead_us):
            self.overhead_us = overhead_us

        def call(self, trial, style, audit=True):
            styles.append(style)
            return Sample(us, 20, self.overhead_us)

    context = SimpleNamespace(card=H100, overhead_us=900, workers={"one"}, policy=stats.GPU)
    context.task = SimpleNamespace(ranking="last", ranked=lambda: [{}])
    session = SimpleNamespace(context=context, lock=GpuLock("test-card"), trial=lambda case: None)
    session.baselines = list
    try:
        interleaved_timing.run(session, [*map(Scripted, overheads_us)], [{}], lambda times: True, 60)
    finally:
        session.lock.close()
    return styles.count("timed")


def test_a_throttled_card_is_timed_again(nvml):
    once = timed_calls()
    nvml.throttles = [POWER_CAP]
    assert timed_calls() == once
    nvml.throttles = [HOT]
    assert timed_calls() == 2 * once
    nvml.throttles = [HOT] * 3
    with pytest.raises(Fault, match="throttled") as fault:
        timed_calls()
    assert fault.value.status == "infra_error"


def test_a_stranger_matters_only_if_it_delays_the_samples(nvml):
    assert timed_calls([5000, 5000])
    nvml.processes = 3
    assert timed_calls()
    with pytest.raises(Fault, match="busy with another process"):
        timed_calls([5000, 5000])
    with pytest.raises(Fault, match="busy with another process"):
        timed_calls([5000], us=100_000)  # Too little to count as hidden time, so no baseline would follow.


def test_a_stranger_is_not_blamed_for_the_time_that_a_program_hides(nvml):
    nvml.processes = 3
    assert timed_calls([5000]) == timed_calls([900])
    assert timed_calls([5000, 900]) == timed_calls([900, 900])


def test_the_least_possible_time_lets_l2_hold_writes_but_not_reads():
    machine = Machine("h100", "", "", {}, l2_bytes=50_000_000, peak_bytes_per_us=1e6)
    assert calibration.least_possible_us(machine, (200_000_000, 4)) == 200
    assert calibration.least_possible_us(machine, (0, 80_000_000)) == 30
    assert calibration.least_possible_us(machine, None) == 0
