"""Two stages: each block writes a partial sum, and one block adds those up."""

from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
THREADS = 256  # knob: 128, 256, 512, 1024
LOADS = 4  # knob: 1, 2, 3, 4, 8
VECTOR = 4  # knob: 2, 4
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

extern "C" __global__ void __launch_bounds__(THREADS)
sum_tiles(const float* x, float* partials, long long n) {
    float sum = block_sum(tile_sum(x, (long long)blockIdx.x * TILE, n));
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

extern "C" __global__ void sum_partials(const float* partials, float* out, long long n) {
    double sum = 0;
#pragma unroll 8
    for (long long i = threadIdx.x; i < n; i += 1024) sum += partials[i];
    float total = block_sum(sum);
    if (threadIdx.x == 0) *out = total;
}
"""
DEFINES = {"THREADS": THREADS, "LOADS": LOADS, "VECTOR": VECTOR, "POLICY": POLICY}
sum_tiles, sum_partials = compile_cuda(SOURCE, "sum_tiles", "sum_partials", **DEFINES)


def custom_kernel(data):
    x, out = data
    n = x.numel()
    blocks = -(-n // (THREADS * LOADS * VECTOR))
    partials = x.new_empty(blocks)
    sum_tiles(blocks, THREADS, x, partials, n)
    sum_partials(1, 1024, partials, out, blocks)
    return out[0]


# EVOLVE-BLOCK-END
