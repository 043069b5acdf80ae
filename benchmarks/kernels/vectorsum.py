"""vectorsum under the official harness: torch.sum, CUB, public submissions, and files given as LABEL=FILE.

`helpers/harness.py` gives the method. The given files also run in test mode. Two of the public submissions
were written for other GPUs, so a patched copy of each is timed too: 69352 is told to tune for this GPU, and
650993 is built for sm_90 in place of sm_100. That build takes about 90 s. `--cache` keeps it, and
`--build-only` makes it without using the GPU.
"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from evolve.evaluator import device
from evolve.evaluator.protocol import UsageError
from evolve.programs import program

from ..helpers import cli, harness, programs


def peers(folder: Path, card: device.Card) -> dict[str, str]:
    fixes = {"vectorsum_69352": ("NVIDIA A100-SXM4-80GB", card.name), "vectorsum_650993": ("sm_100", "sm_90")}
    found = {}
    for path in programs.peer_files(folder):
        source = program.read(path, "peer")
        if fix := fixes.get(path.stem):
            found[f"{path.stem}, patched"] = programs.replaced(source, *fix)
        else:
            found[path.stem] = source
    return found


def labelled(argument: str) -> tuple[str, str]:
    label, _, path = argument.rpartition("=")
    return label or path, program.read(Path(path), "submission")


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("files", nargs="*", metavar="LABEL=FILE")
    parser.add_argument("--peers", type=Path, required=True, metavar="PATH", help="holds vectorsum_*.py")
    parser.add_argument("--build-only", action="store_true", help="fill --cache, and time nothing")
    given = parser.parse_intermixed_args()
    if given.build_only and not given.cache:
        raise UsageError("--build-only would keep nothing. Add --cache DIR.")
    card, ours = device.find(given.gpu), [labelled(argument) for argument in given.files]
    cub = program.read(Path(__file__).with_name("programs") / "cub_sum.py", "kernel")
    rivals = {"CUB DeviceReduce": cub, **peers(given.peers, card)}
    entries = [("torch.sum", programs.TORCH_SUM), *ours, *rivals.items()]
    with harness.Harness(given.reference_kernels, card, given.cache) as official:
        table = cli.Tables(card.name, given.json)
        if given.build_only:
            slow = {label: source for label, source in entries if harness.SLOW_BUILD.search(source)}
            failed = official.build([harness.Entry(source) for source in slow.values()])
            table.table("Builds", "Program", "Outcome")
            for label, source in slow.items():
                table.row(label, failed[source].failure if source in failed else "built")
            return
        title = f"vectorsum under the official harness, median of {given.repeats} runs"
        table.table(title, "Program", "µs", "Range", "Speed-up over torch.sum", "Check")
        scores = official.scores([source for _, source in entries], given.repeats, [s for _, s in ours])
        times = []
        for (label, _), score in zip(entries, scores, strict=True):
            times.append(score.us)
            speedup = times[0] / score.us if times[0] and score.us else None
            table.row(label, score.us, score.range, speedup, score.check, **asdict(score))


if __name__ == "__main__":
    cli.run(main)
