"""Archives with made-up times, built through `Archive.add` and `Archive.record` as a search builds them."""

import math
import random
import time
import zlib
from dataclasses import replace

from evolve.evaluator.protocol import Brief, CaseTime, Comparison, Kernel, Machine, Problem, Result
from evolve.programs import program
from evolve.search import creation
from evolve.search.archive import Archive
from evolve.settings import Settings
from evolve.storage.records import Ticket
from evolve.storage.store import Store

BRIEF = Brief("vectorsum", "Sum a vector.", "size=52428800", "torch.sum", "vectorsum_v2")
CARD = Machine(
    "mock", "Mock GPU", "0", {"python": "3.12", "torch": "2.11", "cuda": "13.0"}, "sm_90", 132, 50 << 20,
    peak_bytes_per_us=3.35e6, read_bytes_per_us=3e6, launch_us=5.0, hidden_us=80.0, floor_us=75.0,
    baseline_us=100.0,
)  # fmt: skip
SIZES = [1_638_400 << step for step in range(6)]
FAILURES = {
    "wrong": "size=1025: got {0}.5, expected exactly {0}.0",
    "compile_error": 'kernel.cu({0}): error: identifier "tile" is undefined',
    "crashed": "CUDA_ERROR_ILLEGAL_ADDRESS",
    "timeout": "no answer in 30 s",
}
HOSTILE = (
    "</script><script>window.attacked = 1</script><img src=http://127.0.0.1:9/x onerror='window.attacked=1'>"
    "<!-- [bold red]rich[/] \x1b[2J\x1b]0;title\x07 \u202e {{ 7 * 7 }} %{x}"
)
FORMULA = "=1+cmd|' /C calc'!A0"
BUILD_LOG = (
    "loading the program: RuntimeError: Error building extension 'sum_tiles'\n"
    + 'cuda.cu(3): warning #177-D: variable "spare" was declared but never referenced\n' * 6
    + 'cuda.cu(41): error: identifier "{}" is undefined\n      sum += tile[i];\n             ^\n'
    + "1 error detected in the compilation of cuda.cu."
)
AWKWARD_SOURCES = [
    "\n\nA = 1\n\n\n\tB = 2  \n \n# é 漢 🙂 \xa0\u2028\n\n",
    f"\ufeffA = 2\r\n# \0\x0c\x85\r {HOSTILE} \\x1b\nB = '{'long ' * 20_000}'",
    "",
]


def empty(folder, machine=CARD, gpu="mock", **settings):
    folder.mkdir(parents=True)
    store = Store.create(folder)
    with store.transaction():
        store.put("made", time.time())
        store.put("gpu", gpu)
        store.put("settings", Settings(task="vectorsum", **settings).to_json())
    archive = Archive(store)
    if machine:
        archive.move_to(machine, BRIEF)
    return archive


def timed(time_us, confirmed=False, **more):
    share = [size / SIZES[-1] for size in SIZES]
    cases = [
        CaseTime(f"size={size}", 6 + (time_us - 6) * part, 9 + 91 * part, 4 * size)
        for size, part in zip(SIZES, share, strict=True)
    ]
    result = Result(
        "ok", None, time_us, 0.08 if confirmed else 0.3, 100.0, 12.0, 300 if confirmed else 20, 321,
        cases if confirmed else cases[-1:], [Kernel("sum_tiles", 38, 16, 128, 256, 0.75)], seconds=0.9,
    )  # fmt: skip
    return replace(result, **more)


def screen(archive, candidate, time_us):
    archive.record(candidate, "screen", timed(time_us))
    return archive.candidate(candidate.id)


def confirm(archive, candidate, time_us, **more):
    """Beside the leader, if there is one. A gain over 0.5% wins."""
    rival, comparison = archive.leader(), None
    if rival:
        gain = 1 - time_us / rival.time_us
        comparison = Comparison("faster" if gain > 0.005 else "too_close", rival.time_us, gain, 0.005)
    archive.record(candidate, "confirm", timed(time_us, True, comparison=comparison, **more), rival)
    return archive.candidate(candidate.id)


def answer(archive, parent, source, note, prompt, reply, model="mock-large", operator="edit", refusal=None):
    """A model's child. The tokens and their cost follow from the text."""
    store, tokens = archive.store, (len(prompt) // 4, len(reply) // 4)
    with store.transaction():
        number = store.next_number(Ticket)
        ticket = Ticket(
            number, f"t{number}", operator, parent.id, parent.score, "", parent.idea, 0, store.now(), prompt
        )
        ticket = replace(ticket, model=model, input_tokens=tokens[0], output_tokens=tokens[1])
        ticket = store.save(replace(ticket, cost=sum(tokens) / 1e6, reply=reply))
        replies, spent, cost = store.get("spending", [0, 0, 0])
        store.put("spending", [replies + 1, spent + sum(tokens), cost + ticket.cost])
        return archive.add(source, "llm", note, parent, ticket, refusal)


def small(folder):
    """A run in which each candidate is there for a reason. Returns the archive, and them by name."""
    archive = empty(folder)
    source = (creation.SEEDS / "vectorsum/cuda_atomic.py").read_text()
    seed = confirm(archive, screen(archive, archive.add(source, "seed", "cuda_atomic.py"), 96), 95)
    source = program.with_knobs(source, {"THREADS": 512})
    tuned = confirm(archive, screen(archive, archive.add(source, "tuner", "THREADS = 512", seed), 89), 90)
    source = source.replace("sum += x[i];", "sum += __ldg(x + i);")
    best = answer(archive, tuned, source, "Read the tail through __ldg.", "The prompt.", "The reply.")
    best = confirm(archive, screen(archive, best, 82), 81)
    archive.record(best, "sanitize", Result("ok", checks=13))
    variants = [
        archive.add(program.with_knobs(source, {"LOADS": n}), "tuner", f"LOADS = {n}", best)
        for n in (1, 2, 8)
    ]
    lucky, close = (
        screen(archive, variants[0], 80.5),
        confirm(archive, screen(archive, variants[1], 80), 80.9),
    )
    nasty = f"{source}\nTEXT = {'0'!r}  # knob: '0', {HOSTILE!r}\n# {HOSTILE}\n"
    hostile = answer(archive, best, nasty, FORMULA + HOSTILE, HOSTILE, HOSTILE, model=HOSTILE)
    archive.record(hostile, "screen", Result("wrong", f"@SUM(A1) {HOSTILE}\nThe second line."))
    mute = answer(archive, best, None, "", "The prompt.", "Sorry.", refusal="the reply has no program")
    named = {
        "seed": seed,
        "tuned": tuned,
        "best": best,
        "lucky": lucky,
        "close": close,
        "queued": variants[2],
    }
    return archive, named | {"hostile": archive.candidate(hostile.id), "mute": mute}


def awkward(folder):
    """The small run, with files that are hard to copy, failed builds, and candidates that never ran."""
    archive, named = small(folder)
    for number, source in enumerate(AWKWARD_SOURCES):
        named[f"file {number}"] = archive.add(source, "tuner", "", named["seed"])
    for name in ("tile", "lane"):
        named[name] = answer(archive, named["seed"], f"{name} = 1", "", "The prompt.", "The reply.")
        archive.record(named[name], "screen", Result("compile_error", BUILD_LOG.format(name)))
    named["spoiled"] = archive.add("SPOILED = 1", "tuner", "", named["seed"])
    archive.record(named["spoiled"], "screen", Result("infra_error", "the GPU fell off the bus"))
    named["twin"] = archive.add(archive.source(named["best"]), "tuner", "", named["seed"])
    for number in range(3):  # Over 16 ids, so two of them start alike.
        archive.add(f"WAITING = {number}", "tuner", "", named["seed"])
    return archive, named


def of_a_user(folder, trace):
    """A task with many long cases, whose code would leave a `trace`. Its one kernel is no gain."""
    archive, code = empty(folder), f"open({str(trace)!r}, 'w')\n"
    problem = Problem("my_attention", "gpu_mode", {"reference.py": code, "task.py": code})
    archive.move_to(CARD, Brief("attn", "", "20 cases, by their geometric mean", "the reference", None))
    with archive.store.transaction():
        archive.describe(problem)
    shared = "heads=128, head_dimension=128, hidden_dimension=7168, distribution=normal, seed=9371"
    cases = [
        CaseTime(f"batch={1 + n % 4}, {shared}, length={128 << n // 4}", 9 * 1.3**n, 10 * 1.28**n, 4096)
        for n in range(20)
    ]
    confirm(archive, archive.add("N = 1", "seed", "seed.py"), 104, cases=cases)
    return archive


def search(folder, count, from_models=1 / 3, seed=0):
    """Grown from the GPU seeds. A model's child has lines, a prompt and a reply of its own, at full size."""
    archive, chance = empty(folder), random.Random(seed)
    sources = {path.name: path.read_text() for path in creation.built_in_seeds("vectorsum", "h100")}
    words = sorted({word for source in sources.values() for word in source.split() if word.isalpha()})
    task, alive, tried = _prose(chance, words, 900), [], set()
    with (store := archive.store).transaction():
        for name, source in sources.items():
            alive.append(_judge(archive, archive.add(source, "seed", name), chance.uniform(92, 108), chance))
        while (number := store.value("SELECT max(number) FROM candidates")) < count:
            parent = alive[int(len(alive) * chance.random() ** 3)]
            tried.add(source := archive.source(parent))
            if store.value("SELECT coalesce(max(number), 0) FROM tickets") < from_models * number:
                child = _rewritten(archive, parent, source, task, words, chance)
                factor = math.exp(chance.gauss(0.1, 0.25))
            else:
                knobs = program.knobs(source)
                turned = {
                    name: chance.choice(knobs[name].choices) for name in chance.choices(list(knobs), k=3)
                }
                if (source := program.with_knobs(source, turned)) in tried:
                    continue
                tried.add(source)
                note = ", ".join(f"{name} = {value!r}" for name, value in turned.items())
                child = archive.add(source, "tuner", note, parent)
                factor = math.prod(
                    _effect(n, value) / _effect(n, knobs[n].value) for n, value in turned.items()
                )
            if child.status == "queued" and child.origin == "llm" and chance.random() < 0.3:
                status, reason = chance.choice(list(FAILURES.items()))
                archive.record(child, "screen", Result(status, reason.format(child.number), seconds=0.5))
            elif child.status == "queued":
                child = _judge(archive, child, 78 + (parent.time_us - 78) * factor, chance)
                alive = sorted([*alive, child], key=lambda each: each.score)[:60]
    return archive


def _effect(name, value):
    return 1 + zlib.crc32(f"{name}{value}".encode()) % 100 / 100 * (zlib.crc32(name.encode()) % 10) / 10


def _judge(archive, candidate, time_us, chance):
    candidate, leader = screen(archive, candidate, time_us + chance.uniform(0, 0.2)), archive.leader()
    return (
        confirm(archive, candidate, time_us) if not leader or time_us < 0.997 * leader.time_us else candidate
    )


def _prose(chance, words, count):
    return "\n\n".join(" ".join(chance.choices(words, k=60)) + "." for _ in range(count // 60))


def _rewritten(archive, parent, source, task, words, chance):
    idea = " ".join(chance.choices(words, k=12)).capitalize() + "."
    lines = [f"STEP_{n} = max({chance.randrange(9999)}, len({chance.choice(words)!r}))" for n in range(8)]
    child = source.split("\nSTEP_0")[0] + "\n" + "\n".join(lines) + "\n"
    prompt = f"{task}\n\n{_prose(chance, words, 120)}\n\n{archive.source(archive.leader())}\n\n{source}"
    reply = f"{idea}\n\n{_prose(chance, words, 240)}\n\n```python\n{child}```"
    model, operator = chance.choice(["mock-large", "mock-small"]), chance.choice(["edit", "rewrite", "port"])
    return answer(archive, parent, child, idea, prompt, reply, model, operator)
