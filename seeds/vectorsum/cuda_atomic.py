"""One launch: each block sums one tile, and adds it to the total atomically."""

import torch
from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
THREADS = 256  # knob: 128, 256, 512, 1024
LOADS = 4  # knob: 1, 2, 3, 4, 8
VECTOR = 4  # knob: 2, 4
WINDOW_KB = 256  # knob: 32, 40, 48, 64, 256
POLICY = ""  # knob: "", ".nc", ".cs", ".nc.L1::no_allocate"

SOURCE = r"""
// Adds up VECTOR floats, read by one instruction under the cache policy.
__device__ __forceinline__ float load(const float* p) {
    float a, b, c, d;
#if VECTOR == 4
    asm("ld.global" POLICY ".v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(a), "=f"(b), "=f"(c), "=f"(d) : "l"(p));
    return (a + b) + (c + d);
#else
    asm("ld.global" POLICY ".v2.f32 {%0, %1}, [%2];" : "=f"(a), "=f"(b) : "l"(p));
    return a + b;
#endif
}

// This thread's share of the tile that starts at `base`.
constexpr int TILE = THREADS * LOADS * VECTOR;
__device__ __forceinline__ float tile_sum(const float* x, long long base, long long n) {
    float sum = 0;
    if (base + TILE <= n) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) sum += load(x + base + (i * THREADS + threadIdx.x) * VECTOR);
    } else {
        for (long long i = base + threadIdx.x; i < n; i += THREADS) sum += x[i];
    }
    return sum;
}

// The result is in thread 0.
__device__ __forceinline__ float block_sum(float value) {
    __shared__ float warps[32];
    for (int step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x >= 32) return 0;
    value = threadIdx.x < blockDim.x / 32 ? warps[threadIdx.x] : 0;
    for (int step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
    return value;
}

// Float atomics would lose too much, so the total is a double. The last block to arrive
// writes it out, and leaves the total and the count at zero for the next call.
__device__ double total;
__device__ unsigned arrived;
__device__ __forceinline__ void finish(float sum, float* out) {
    if (threadIdx.x) return;
    atomicAdd(&total, (double)sum);
    __threadfence();
    if (atomicInc(&arrived, gridDim.x - 1) == gridDim.x - 1) {
        __threadfence();
        *out = __longlong_as_double(atomicExch((unsigned long long*)&total, 0));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) sum_tiles(const float* x, float* out, long long n) {
    finish(block_sum(tile_sum(x, (long long)blockIdx.x * TILE, n)), out);
}
"""
DEFINES = {"THREADS": THREADS, "LOADS": LOADS, "VECTOR": VECTOR, "POLICY": POLICY}

# Reserving unused shared memory limits the blocks per SM, which caps the bytes in flight at WINDOW_KB.
RESIDENT = max(1, WINDOW_KB * 256 // (THREADS * LOADS * VECTOR))
SHARED = torch.cuda.get_device_properties().shared_memory_per_multiprocessor // (RESIDENT + 1) - 512
SHARED *= WINDOW_KB < 256 and RESIDENT * THREADS < 2048
sum_tiles = compile_cuda(SOURCE, "sum_tiles", shared=SHARED, **DEFINES)


def custom_kernel(data):
    x, out = data
    n = x.numel()
    sum_tiles(-(-n // (THREADS * LOADS * VECTOR)), THREADS, x, out, n)
    return out[0]


# EVOLVE-BLOCK-END
