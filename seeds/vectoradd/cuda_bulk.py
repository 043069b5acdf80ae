"""Bulk copies move whole tiles to shared memory and back, so that DRAM sees long runs."""

# Needs compute capability 9.0 or later, for bulk copies.

import torch
from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
TILE = 4096  # knob: 2048, 4096, 8192
RESIDENT = 8  # knob: 3, 4, 6, 8
LOAD = "evict_normal"  # knob: "evict_normal", "evict_first"
STORE = "evict_normal"  # knob: "evict_normal", "evict_first"
THREADS = 256

SOURCE = r"""
__device__ __forceinline__ unsigned address(const void* p) { return __cvta_generic_to_shared(p); }

#define POLICY(kind) "{ .reg .b64 policy; createpolicy.fractional.L2::" kind ".b64 policy, 1.0;"

__device__ __forceinline__ void expect(unsigned barrier, int bytes) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;"
                 "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void fetch(void* to, const void* from, int bytes, unsigned barrier) {
    asm volatile(POLICY(LOAD) "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1], %2, [%3], policy; }"
                 ::"r"(address(to)), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

__device__ __forceinline__ void wait(unsigned barrier) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;"
                 "@!done bra again; }" ::"r"(barrier) : "memory");
}

// The whole block calls this. Thread 0 stays until the copy has read the shared memory.
__device__ __forceinline__ void send(void* to, const void* from, int bytes) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    if (threadIdx.x) return;
    asm volatile(POLICY(STORE) "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint"
                 " [%0], [%1], %2, policy; cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; }"
                 ::"l"(to), "r"(address(from)), "r"(bytes) : "memory");
}

__device__ __forceinline__ unsigned add(unsigned a, unsigned b) {  // Two halves at once.
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

extern "C" __global__ void __launch_bounds__(THREADS)
add_tiles(const unsigned short* a, const unsigned short* b, unsigned short* out, long long n) {
    extern __shared__ __align__(128) uint4 left[];
    __shared__ unsigned long long arrival;
    uint4* right = left + TILE / 8;
    const long long base = (long long)blockIdx.x * TILE;
    if (base + TILE > n) {
        for (long long i = base + threadIdx.x; i < n; i += THREADS) out[i] = add(a[i], b[i]);
        return;
    }
    if (threadIdx.x == 0) {
        expect(address(&arrival), 4 * TILE);
        fetch(left, a + base, 2 * TILE, address(&arrival));
        fetch(right, b + base, 2 * TILE, address(&arrival));
    }
    __syncthreads();
    wait(address(&arrival));
#pragma unroll
    for (int step = 0; step < TILE / 8; step += THREADS) {
        const int i = step + threadIdx.x;
        const uint4 x = left[i], y = right[i];
        left[i] = make_uint4(add(x.x, y.x), add(x.y, y.y), add(x.z, y.z), add(x.w, y.w));
    }
    send(out + base, left, 2 * TILE);
}
"""

# Shared memory beyond the two tiles caps the blocks on an SM at RESIDENT.
SHARE = torch.cuda.get_device_properties().shared_memory_per_multiprocessor // (RESIDENT + 1) - 512
SHARED = max(4 * TILE, SHARE)
add_tiles = compile_cuda(
    SOURCE, "add_tiles", shared=SHARED, THREADS=THREADS, TILE=TILE, LOAD=LOAD, STORE=STORE
)


def custom_kernel(data):
    a, b, out = data
    n = a.numel()
    add_tiles(-(-n // TILE), THREADS, a, b, out, n)
    return out


# EVOLVE-BLOCK-END
