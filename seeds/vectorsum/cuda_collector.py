"""One launch with no fence or ticket: blocks post their sums in slots, and block 0 collects them."""

import torch
from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
THREADS = 256  # knob: 128, 256, 512, 1024
LOADS = 4  # knob: 1, 2, 3, 4, 8
VECTOR = 4  # knob: 2, 4
WINDOW_KB = 256  # knob: 32, 40, 48, 64, 256
DIRECT = 0  # knob: 0, 128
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

// A slot holds the inverted bits of a sum, so that zero means empty: no addition gives the NaN of all ones.
__device__ __forceinline__ float opened(unsigned slot) { return __uint_as_float(~slot); }

// Each thread waits for four slots at a time, and leaves them empty for the next call.
__device__ __forceinline__ float collect(uint4* slots, int count) {
    double sum = 0;
    for (int i = threadIdx.x; 4 * i < count; i += THREADS) {
        uint4 s;
        do {
            asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(s.x), "=r"(s.y), "=r"(s.z), "=r"(s.w) : "l"(slots + i) : "memory");
            if (4 * i + 1 >= count) s.y = ~0u;
            if (4 * i + 2 >= count) s.z = ~0u;
            if (4 * i + 3 >= count) s.w = ~0u;
        } while (!(s.x && s.y && s.z && s.w));
        sum += (opened(s.x) + opened(s.y)) + (opened(s.z) + opened(s.w));
        slots[i] = make_uint4(0, 0, 0, 0);
    }
    return block_sum(sum);
}

// The last DIRECT blocks add straight to `out`, so that the collector's delay overlaps their loads.
// Each such float addition can lose 6e-8 of the total, which is what limits their number.
__device__ volatile long long cleared;  // The latest call for which `out` has been set to zero.

extern "C" __global__ void __launch_bounds__(THREADS)
sum_tiles(const float* x, float* out, unsigned* slots, long long n, long long call) {
    const int tile = (int)blockIdx.x - 1, posted = (int)gridDim.x - 1 - DIRECT;
    if (tile < 0) {
        if (DIRECT && threadIdx.x == 0) {
            *out = 0;
            __threadfence();
            cleared = call;
        }
        float total = collect((uint4*)slots, posted);
        if (threadIdx.x) return;
        if (DIRECT) atomicAdd(out, total);
        else *out = total;
        return;
    }
    const bool direct = DIRECT && tile >= posted;
    long long seen = direct && threadIdx.x == 0 ? cleared : call;
    float sum = block_sum(tile_sum(x, (long long)tile * TILE, n));
    if (threadIdx.x) return;
    while (seen != call) seen = cleared;
    if (direct) atomicAdd(out, sum);
    else asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(slots + tile), "r"(~__float_as_uint(sum)));
}
"""
DEFINES = {"THREADS": THREADS, "LOADS": LOADS, "VECTOR": VECTOR, "POLICY": POLICY}

# Reserving unused shared memory limits the blocks per SM, which caps the bytes in flight at WINDOW_KB.
RESIDENT = max(1, WINDOW_KB * 256 // (THREADS * LOADS * VECTOR))
SHARED = torch.cuda.get_device_properties().shared_memory_per_multiprocessor // (RESIDENT + 1) - 512
SHARED *= WINDOW_KB < 256 and RESIDENT * THREADS < 2048
sum_tiles = compile_cuda(SOURCE, "sum_tiles", shared=SHARED, DIRECT=DIRECT, **DEFINES)
slots = torch.zeros(1 << 18, dtype=torch.int32, device="cuda")
calls = 0


def custom_kernel(data):
    global slots, calls
    x, out = data
    n = x.numel()
    tiles = -(-n // (THREADS * LOADS * VECTOR))
    if tiles + 4 > slots.numel():
        slots = slots.new_zeros(2 * tiles)
    calls += 1
    sum_tiles(tiles + 1, THREADS, x, out, slots, n, calls)
    return out[0]


# EVOLVE-BLOCK-END
