"""The launcher on a GPU. tests/evaluator/test_inlining.py has what needs none."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from cuda.bindings import driver

from evolve.evaluator.inlining import inline
from evolve.evaluator.worker.launcher import compile_cuda, load_triton

pytestmark = pytest.mark.gpu

ADD = """
extern "C" __global__ void add(const float* x, float* out, int n, float amount) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = x[i] + amount;
}
"""


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_float))


def inlined(current_stream):
    exec(inline("from evolve_cuda import compile_cuda", current_stream=current_stream), names := {})
    return names["compile_cuda"]


@pytest.fixture(scope="module", params=["imported", "inlined"])
def add(request):
    return (compile_cuda if request.param == "imported" else inlined(True))(ADD, "add")


def zeros(n, dtype=torch.float32):
    return torch.zeros(n, dtype=dtype, device="cuda")


def test_each_type_of_argument_arrives():
    source = """
    struct Pair { int a; float b; };
    __global__ void echo(double* out, signed char c, int i, unsigned short h, unsigned u, long long l,
                         float f, bool b, double d, size_t z, Pair p, const float* nothing) {
        const double all[] = {1. * c, 1. * i, 1. * h, 1. * u, 1. * l, f, 1. * b, d, 1. * z, 1. * p.a, p.b};
        for (int k = 0; k < 11; k++) out[k] = nothing ? 0 : all[k];
    }"""
    values = [-3, -(2**31), 65535, 2**32 - 1, -(2**40), 2, True, 0.1, 2**63]
    compile_cuda(source, "echo")(1, 1, out := zeros(11, torch.float64), *values, Pair(7, 0.5), None)
    assert out.tolist() == [*values, 7, 0.5]


def test_kernels_of_one_source_share_variables_and_take_3d_grids_and_much_shared_memory():
    source = """
    __device__ int threads;
    __global__ void count() { atomicAdd(&threads, STEP); }
    template <class T> __global__ void read(T* out) {
        extern __shared__ int words[];
        ((volatile int*)words)[15000] = threads;
        *out = ((volatile int*)words)[15000];
    }"""
    count, read = compile_cuda(source, "count", "read<float>", shared={"read<float>": 64000}, STEP=2)
    count((2, 3, 4), (5, 6))
    read(1, 1, out := torch.zeros(1, pin_memory=True))
    torch.cuda.synchronize()
    assert out.item() == 2 * 720
    with pytest.raises(RuntimeError, match="block 4096"):
        count(1, 4096)
    with pytest.raises(ValueError, match="shared memory"):
        compile_cuda(ADD, "add", shared=1 << 20)


def test_a_cluster():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("Clusters need compute capability 9.0.")
    source = """
    __global__ void __cluster_dims__(4, 1, 1) ranks(unsigned* out) {
        asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(out[blockIdx.x]));
    }"""
    compile_cuda(source, "ranks")(8, 1, out := zeros(8, torch.int32))
    assert out.tolist() == [0, 1, 2, 3] * 2


def test_it_waits_for_earlier_work_on_a_side_stream(add):
    x, out = zeros(32), zeros(32)
    x.fill_(0)  # Loading a kernel for the first time would synchronize.
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(1)
        add(1, 32, x, out, 32, 2)
    torch.cuda.synchronize()
    assert out.tolist() == [3] * 32


def test_threads_with_no_context_launch_at_once(add):
    def work(x, amount):
        driver.cuCtxSetCurrent(driver.CUcontext(0))
        for _ in range(200):
            add(1, 32, x, x, 32, amount)

    totals = [zeros(32) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, totals, range(4)))
    assert [x.tolist() for x in totals] == [[200 * amount] * 32 for amount in range(4)]


def test_in_a_backward_pass(add):
    class Marked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            add(1, 32, gradient, out := torch.empty_like(gradient), 32, 5)
            return out

    Marked.apply(x := zeros(32).requires_grad_()).backward(zeros(32))
    assert x.grad.tolist() == [5] * 32


def test_a_cuda_graph_captures_it(add):
    x, graph = zeros(32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add(1, 32, x, x, 32, 1)
    for _ in range(3):
        graph.replay()
    assert x.tolist() == [3] * 32


@triton.jit(do_not_specialize=["n"])
def scale(x, out, n, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, factor * tl.load(x + at, at < n), at < n)


def test_a_triton_kernel():
    x, out = torch.arange(300.0, device="cuda"), zeros(300)
    load_triton(scale.warmup(x, out, 0, 1.0, 128, grid=(1,)))(3, x, out, 299, 0.5)
    assert out.tolist() == [n / 2 for n in range(299)] + [0]


def test_a_tensor_map_arrives_whole():
    source = """
    struct __align__(64) Map { unsigned long long words[16]; };
    __global__ void echo(char c, const __grid_constant__ Map map, unsigned long long* out) {
        out[threadIdx.x] = map.words[threadIdx.x];
    }"""
    words, tensor_map = (ctypes.c_longlong * 16)(*range(16)), driver.CUtensorMap()
    ctypes.memmove(tensor_map.getPtr(), words, 128)
    compile_cuda(source, "echo")(1, 16, 0, tensor_map, out := zeros(16, torch.int64))
    assert out.tolist() == list(range(16))


def test_the_form_for_a_submission():
    inlined(False)(ADD, "add")(1, 32, x := zeros(32), x, 32, 1.5)
    assert x.tolist() == [1.5] * 32
