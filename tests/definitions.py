"""Small problems in the form of SOL-ExecBench and FlashInfer-Bench, and solutions for them."""

import json
from pathlib import Path

import torch

VAR = {"type": "var"}
NORM = {
    "name": "scaled_norm",
    "description": "Normalizes each row, and gives each row's mean square too.",
    "axes": {
        "rows": VAR,
        "half": {"type": "const", "value": 8},
        "width": {"type": "expr", "expression": "half * 2"},
    },
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "float32"},
        "norm_weight": {"shape": ["width"], "dtype": "float32"},
        "eps": {"shape": None, "dtype": "float32"},
    },
    "outputs": {
        "y": {"shape": ["rows", "width"], "dtype": "float32"},
        "square": {"shape": ["rows", "1"], "dtype": "float32"},
    },
    "reference": """\
import torch


def run(x, norm_weight, eps):
    square = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(square + eps) * norm_weight, square
""",
}
INTO_BUFFERS = """\
import torch

calls = []


def fill(x, norm_weight, eps, y, square):
    calls.append(eps)
    torch.mean(x * x, -1, keepdim=True, out=square)
    torch.mul(x, norm_weight / (square + eps).sqrt(), out=y)
"""
PAGED = {
    "name": "paged_sum",
    "op_type": "paged",
    "axes": {"pages": VAR, "used": VAR, "width": {"type": "const", "value": 4}},
    "inputs": {
        "cache": {"shape": ["pages", "width"], "dtype": "float32"},
        "table": {"shape": ["used"], "dtype": "int32"},
    },
    "outputs": {"total": {"shape": ["width"], "dtype": "float32"}},
    "reference": "def run(cache, table):\n    return cache[table.long()].sum(0)\n",
}


def rows(count, eps=1e-6, **more):
    return {"uuid": "1", "axes": {"rows": count}, "inputs": {"eps": {"type": "scalar", "value": eps}}} | more


def write(path, *documents):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in documents))
    return str(path)


def problem(definition=NORM, workloads=None, folder="problem"):
    write(f"{folder}/definition.json", definition)
    write(f"{folder}/workload.jsonl", *(workloads or [rows(3)]))
    return folder


def trace_set(definition, workloads, folder="set"):
    traces = [{"definition": definition["name"], "solution": None, "workload": each} for each in workloads]
    write(f"{folder}/workloads/kind/{definition['name']}.jsonl", *traces)
    return write(f"{folder}/definitions/kind/{definition['name']}.json", definition)


def stored_table(values, path, pages=9):
    """Writes a safetensors file below `set`, and returns a workload of PAGED that reads it."""
    data = torch.tensor(values, dtype=torch.int32).numpy().tobytes()
    entry = {"dtype": "I32", "shape": [len(values)], "data_offsets": [4, 4 + len(data)]}
    header = json.dumps({"__metadata__": {"by": "a test"}, "pages": entry}).encode()
    (file := Path("set", path)).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4) + data)
    table = {"type": "safetensors", "path": path, "tensor_key": "pages"}
    return {"uuid": path, "axes": {"pages": pages, "used": len(values)}, "inputs": {"table": table}}


def solution(files, entry_point, path="solution.json", **spec):
    document = {
        "name": "mine",
        "definition": NORM["name"],
        "author": "a test",
        "spec": {"languages": ["pytorch"], "target_hardware": ["LOCAL"], "entry_point": entry_point} | spec,
        "sources": [{"path": name, "content": text} for name, text in files.items()],
    }
    return write(path, document)
