"""The product of two float16 matrices: GPU MODE's `matmul_v2`."""

from typing import Any

import torch

from ..task import Case, Task, returning


class MatMul(Task):
    name = "matmul"
    leaderboard = "matmul_v2"
    description = """\
Multiply two matrices. `custom_kernel((a, b, out))` gets contiguous float16 tensors of shapes (m, k), (k, n)
and (m, n), where m, n and k are multiples of 16. `a` and `b` are uniform in 0 to 1, and `out` is
uninitialised. It returns the product as float16, in `out` or a new tensor. Every element must equal that of
torch's `a @ b`. On a GPU that means rounding as cuBLAS does: tensor cores with one float32 accumulator for
each element, through k in order, with no split of k."""
    baseline = returning("torch.mm(data[0], data[1], out=data[2])")
    baseline_name = "torch.mm"
    outputs = (2,)
    tolerance = 0.0  # The leaderboard's 1e-5 is less than one ulp of float16.

    def tests(self) -> list[Case]:
        official = _cases((64, 64, 64), (128, 128, 128), (256, 256, 256), (32, 512, 32), (64, 1024, 64))
        large = (2320, 2576, 336) if self.device.type == "cuda" else (144, 272, 80)
        # cuBLAS may add in another order at these shapes, so their data sums exactly in any order.
        return official + [case | {"data": "coarse"} for case in _cases(large, (16, 16, 16), (48, 80, 400))]

    def benchmarks(self) -> list[Case]:
        if self.device.type != "cuda":
            return _cases((128, 128, 128), (128, 160, 128))
        cubes = [(size, size, size) for size in (128, 256, 512, 1024, 2048)]
        return _cases(*cubes, (1024, 1536, 1024), (2048, 3072, 2048), (4096, 5120, 4096))

    def generate(self, case: Case, seed: int) -> tuple[torch.Tensor, ...]:
        generator, m, n, k = torch.Generator(self.device).manual_seed(seed), case["m"], case["n"], case["k"]
        out = torch.empty(m, n, dtype=torch.float16, device=self.device)
        a, b = (out.new_empty(shape).uniform_(generator=generator) for shape in ((m, k), (k, n)))
        if case.get("data") == "coarse" or self.device.type != "cuda":  # CPUs differ in their order too.
            # In steps of 1/64, float32 adds up to 4,096 products exactly.
            a, b = (x.mul_(64).floor_().div_(64) for x in (a, b))
        return a, b, out

    def reference(self, data: Any) -> torch.Tensor:
        a, b, _ = data
        return torch.mm(a, b) if self.device.type == "cuda" else torch.mm(a.float(), b.float()).half()


def _cases(*shapes: tuple[int, int, int]) -> list[Case]:
    return [{"m": m, "n": n, "k": k} for m, n, k in shapes]


TASK = MatMul
