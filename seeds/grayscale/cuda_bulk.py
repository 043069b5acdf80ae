"""Bulk copies move whole tiles to shared memory and back, so that DRAM sees long runs."""

# Needs compute capability 9.0 or later, for bulk copies.

import torch
from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
TILE = 1024  # knob: 512, 1024, 2048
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

// The size is even, so even the last tile is a multiple of 16 bytes.
extern "C" __global__ void __launch_bounds__(THREADS) to_gray(const float* image, float* out, long long n) {
    extern __shared__ __align__(128) float rgb[];
    __shared__ unsigned long long arrival;
    float* gray = rgb + 3 * TILE;
    const long long base = (long long)blockIdx.x * TILE;
    const int pixels = min(n - base, (long long)TILE);
    if (threadIdx.x == 0) {
        expect(address(&arrival), 12 * pixels);
        fetch(rgb, image + 3 * base, 12 * pixels, address(&arrival));
    }
    __syncthreads();
    wait(address(&arrival));
#pragma unroll
    for (int step = 0; step < TILE; step += THREADS) {
        const int i = step + threadIdx.x;
        if (i < pixels) gray[i] = 0.2989f * rgb[3 * i] + 0.5870f * rgb[3 * i + 1] + 0.1140f * rgb[3 * i + 2];
    }
    send(out + base, gray, 4 * pixels);
}
"""

# Shared memory beyond the two tiles caps the blocks on an SM at RESIDENT.
SHARE = torch.cuda.get_device_properties().shared_memory_per_multiprocessor // (RESIDENT + 1) - 512
SHARED = max(16 * TILE, SHARE)
to_gray = compile_cuda(SOURCE, "to_gray", shared=SHARED, THREADS=THREADS, TILE=TILE, LOAD=LOAD, STORE=STORE)


def custom_kernel(data):
    image, out = data
    n = out.numel()
    to_gray(-(-n // TILE), THREADS, image, out, n)
    return out


# EVOLVE-BLOCK-END
