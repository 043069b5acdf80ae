"""Runs generated programs in Triton's interpreter, which has to be chosen before Triton is imported.

Each line of input has a problem and a program. Each line of output has the judge's complaint, or null.
"""

import json
import sys

import torch

from evolve.evaluator import formats
from evolve.evaluator.formats.function import programs
from evolve.evaluator.formats.function.runner import Runner
from evolve.evaluator.protocol import Problem
from evolve.export.op_runtime import load


def mismatch(problem, source, module):
    task = formats.load(problem, torch.device("cpu"))
    for case in problem.spec["timed"]:
        expected = task.reference(data := task.generate(case, 1))
        candidate = Runner(problem.spec, getattr(load(module, source), programs.entry_point(problem.spec)))
        if wrong := task.mismatch(case, data, candidate(data), expected):
            return f"at {case}: {wrong}"
    return None


if __name__ == "__main__":
    for number, (problem, source) in enumerate(map(json.loads, sys.stdin)):
        print(json.dumps(mismatch(Problem(**problem), source, f"program{number}")))
