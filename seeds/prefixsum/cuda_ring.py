"""Persistent blocks with a ring of tiles: warps load, sum, look back and scan, each at its own pace."""

# Needs compute capability 9.0 or later, for bulk copies.

import torch
from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
WARPS = 8  # knob: 4, 8
ROWS = 4  # knob: 2, 4
BLOCKS = 1  # knob: 1, 2
WINDOW_KB = 96  # knob: 48, 64, 96

SOURCE = r"""
constexpr int TILE = WARPS * ROWS * 128;
typedef unsigned long long Slot;  // A float under the number of the call that wrote it, so none is cleared.
typedef unsigned long long Barrier;

__device__ __forceinline__ unsigned address(const void* p) { return __cvta_generic_to_shared(p); }

__device__ __forceinline__ void init(Barrier& barrier, int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(&barrier)), "r"(count) : "memory");
}

__device__ __forceinline__ void arrive(Barrier& barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address(&barrier)) : "memory");
}

// For the use that this step makes of its stage.
__device__ __forceinline__ void wait(Barrier* barriers, int step) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                 "@!done bra again; }" ::"r"(address(barriers + step % STAGES)), "r"(step / STAGES % 2)
                 : "memory");
}

__device__ __forceinline__ void fetch(void* to, const void* from, Barrier& barrier) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(address(to)), "l"(from), "n"(4 * TILE), "r"(address(&barrier)) : "memory");
}

__device__ __forceinline__ float warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

// Scans a warp's row of 128 floats on top of `carry`, which moves to the end of the row.
__device__ __forceinline__ float4 scan_row(float4 v, float& carry) {
    v.y += v.x, v.z += v.y, v.w += v.z;
    float through = v.w;
    for (int step = 1; step < 32; step *= 2) {
        const float below = __shfl_up_sync(~0u, through, step);
        if (threadIdx.x % 32 >= step) through += below;
    }
    const float before = carry + (through - v.w);
    carry += __shfl_sync(~0u, through, 31);
    return make_float4(before + v.x, before + v.y, before + v.z, before + v.w);
}

// A thread's share of a tile. A whole tile is in its stage; the last, if short, is read in place.
__device__ __forceinline__ void load(float4* rows, const float* stage, const float* x, int first, int size) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        const int at = first + 128 * row, left = size - at;
        if (size == TILE) rows[row] = *(const float4*)(stage + at);
        else rows[row] = make_float4(left > 0 ? x[at] : 0, left > 1 ? x[at + 1] : 0,
                                     left > 2 ? x[at + 2] : 0, left > 3 ? x[at + 3] : 0);
    }
}

__device__ __forceinline__ void store(float* p, float4 v, int left) {
    if (left > 3) *(float4*)p = v;
    else if (left > 0) {
        p[0] = v.x;
        if (left > 1) p[1] = v.y;
        if (left > 2) p[2] = v.z;
    }
}

// The sum of the tiles from `first` up to `last`. All of a batch's slots are asked for at once.
__device__ __forceinline__ float gather(volatile Slot* sums, int first, int last, unsigned call) {
    constexpr int BATCH = 6 * BLOCKS;
    float sum = 0;
    for (int at = first + threadIdx.x % 32; at < last; at += 32 * BATCH) {
        Slot seen[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) seen[i] = at + 32 * i < last ? sums[at + 32 * i] : (Slot)call << 32;
        for (bool missing = true; missing;) {
            missing = false;
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                if (seen[i] >> 32 != call) seen[i] = sums[at + 32 * i], missing = true;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) sum += __uint_as_float(seen[i]);
    }
    return warp_sum(sum);
}

__device__ unsigned drawn;  // Tiles go out in order, so a block waits only for tiles that are under way.

extern "C" __global__ void __launch_bounds__(64 * WARPS + 64, BLOCKS)
scan_tiles(const float* x, float* out, Slot* sums, long long n, long long call) {
    extern __shared__ __align__(128) float ring[];
    __shared__ Barrier loaded[STAGES], ready[STAGES], vacant[STAGES];
    __shared__ float warp_sums[STAGES][WARPS], before[STAGES];
    __shared__ int tile_in[STAGES];
    const int tiles = (n + TILE - 1) / TILE, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    if (threadIdx.x < STAGES) {
        init(loaded[threadIdx.x], 1), init(ready[threadIdx.x], 2), init(vacant[threadIdx.x], WARPS);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();

    if (warp == 2 * WARPS) {  // The loader. Each block draws one tile too many, and the last leaves zero.
        for (int step = 0, tile = 0; lane == 0 && tile < tiles; step++) {
            const int stage = step % STAGES;
            if (step >= STAGES) wait(vacant, step - STAGES);
            tile_in[stage] = tile = atomicInc(&drawn, tiles + gridDim.x - 1);
            if (step >= IN_FLIGHT) wait(loaded, step - IN_FLIGHT);
            const long long start = (long long)tile * TILE;
            if (start + TILE > n) arrive(loaded[stage]);
            else fetch(ring + stage * TILE, x + start, loaded[stage]);
        }
        return;
    }
    double total = 0;  // Of the tiles before `counted`.
    for (int step = 0, counted = 0;; step++) {
        wait(loaded, step);
        const int stage = step % STAGES, tile = tile_in[stage];
        if (tile >= tiles) return;
        const long long start = (long long)tile * TILE;
        const int size = min(n - start, (long long)TILE), first = warp % WARPS * ROWS * 128 + 4 * lane;
        float4 rows[ROWS];
        if (warp > 2 * WARPS) {  // Looks back as far as this block's last tile.
            total += gather(sums, counted, tile, call);
            counted = tile;
            if (lane == 0) before[stage] = total, arrive(ready[stage]);
        } else if (warp < WARPS) {  // These post a tile's sum as soon as it lands.
            load(rows, ring + stage * TILE, x + start, first, size);
            float sum = 0;
#pragma unroll
            for (const float4& v : rows) sum += (v.x + v.y) + (v.z + v.w);
            sum = warp_sum(sum);
            if (lane == 0) warp_sums[stage][warp] = sum;
            asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory");
            if (threadIdx.x == 0) {
#pragma unroll
                for (int i = 1; i < WARPS; i++) sum += warp_sums[stage][i];
                *(volatile Slot*)(sums + tile) = (Slot)call << 32 | __float_as_uint(sum);
                arrive(ready[stage]);
            }
        } else {
            load(rows, ring + stage * TILE, x + start, first, size);
            wait(ready, step);
            float carry = before[stage] + warp_sum(lane < warp - WARPS ? warp_sums[stage][lane] : 0);
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                const int at = first + 128 * row;
                store(out + start + at, scan_row(rows[row], carry), size - at);
            }
            __syncwarp();
            if (lane == 0) arrive(vacant[stage]);
        }
    }
}
"""
TILE = WARPS * ROWS * 128
RING_KB = torch.cuda.get_device_properties().shared_memory_per_multiprocessor // 1024 - 4
STAGES = min(16, RING_KB * 256 // (BLOCKS * TILE) - (BLOCKS > 1))
# The ring fills shared memory, so that tiles can wait for their look back. Only WINDOW_KB are in flight.
IN_FLIGHT = min(STAGES - 1, max(1, WINDOW_KB * 256 // (BLOCKS * TILE)))
DEFINES = {"WARPS": WARPS, "ROWS": ROWS, "BLOCKS": BLOCKS, "STAGES": STAGES, "IN_FLIGHT": IN_FLIGHT}
scan_tiles = compile_cuda(SOURCE, "scan_tiles", shared=4 * STAGES * TILE, **DEFINES)
GRID = BLOCKS * torch.cuda.get_device_properties().multi_processor_count
slots = torch.zeros(1 << 18, dtype=torch.int64, device="cuda")
calls = 0


def custom_kernel(data):
    global slots, calls
    x, out = data
    n = x.numel()
    tiles = -(-n // TILE)
    if tiles > slots.numel():
        slots = slots.new_zeros(tiles)
    calls += 1
    scan_tiles(min(tiles, GRID), 64 * WARPS + 64, x, out, slots, n, calls)
    return out


# EVOLVE-BLOCK-END
