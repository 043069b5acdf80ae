"""Reduce ahead: a block sums one tile, which brings it into L2, and scans one that was summed a while ago."""

import torch
from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
THREADS = 256  # knob: 256, 512, 1024
ROWS = 4  # knob: 2, 4
LAG_MB = 8  # knob: 8, 10, 12
EVICT_OUTPUT = 0  # knob: 0, 1

SOURCE = r"""
constexpr int TILE = THREADS * ROWS * 4, WARPS = THREADS / 32;
typedef unsigned long long Slot;  // A float under the number of the call that wrote it, so none is cleared.

__device__ __forceinline__ void post(volatile Slot* slot, float value, unsigned call) {
    *slot = (Slot)call << 32 | __float_as_uint(value);
}

// Blocks are numbered as they start, so one waits only for blocks that are running. The last leaves zero.
__device__ unsigned started;
__device__ __forceinline__ int take_ticket() {
    __shared__ int ticket;
    if (threadIdx.x == 0) ticket = atomicInc(&started, gridDim.x - 1);
    __syncthreads();
    return ticket;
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

// These two take the number of floats that are left from `p` on.
__device__ __forceinline__ float4 load_tail(const float* p, int left) {
    return make_float4(left > 0 ? p[0] : 0, left > 1 ? p[1] : 0, left > 2 ? p[2] : 0, left > 3 ? p[3] : 0);
}

__device__ __forceinline__ void store_tail(float* p, int left, float4 v) {
    if (left > 0) p[0] = v.x;
    if (left > 1) p[1] = v.y;
    if (left > 2) p[2] = v.z;
    if (left > 3) p[3] = v.w;
}

__device__ __forceinline__ void store(float* p, float4 v) {
    if (EVICT_OUTPUT) __stcs((float4*)p, v);
    else *(float4*)p = v;
}

// This thread's share of a tile, from `first` on, with zeros beyond `size`.
__device__ __forceinline__ void load(float4* rows, const float* tile, int first, int size, bool evict) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) rows[row] = make_float4(0, 0, 0, 0);
    if (size == TILE) {
        const float4* p = (const float4*)(tile + first);
#pragma unroll
        for (int row = 0; row < ROWS; row++) rows[row] = evict ? __ldcs(p + 32 * row) : __ldcg(p + 32 * row);
    } else if (size > 0) {
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            rows[row] = load_tail(tile + first + 128 * row, size - first - 128 * row);
    }
}

__device__ __forceinline__ float rows_sum(const float4* rows) {
    float sum = 0;
#pragma unroll
    for (int row = 0; row < ROWS; row++) sum += (rows[row].x + rows[row].y) + (rows[row].z + rows[row].w);
    return warp_sum(sum);
}

// All that comes before a tile is the sums of the last THREADS - 1 tiles, and the running total of the one
// before those. With enough lag they are all there at the first look.
__device__ __forceinline__ float look_back(volatile Slot* sums, volatile Slot* totals, int tile, int call) {
    const int earlier = tile - 1 - (int)threadIdx.x;
    if (earlier < 0) return 0;
    volatile Slot* slot = (threadIdx.x == THREADS - 1 ? totals : sums) + earlier;
    Slot seen;
    while ((seen = *slot) >> 32 != call) __nanosleep(40);
    return __uint_as_float(seen);
}

extern "C" __global__ void __launch_bounds__(THREADS)
scan_tiles(const float* x, float* out, Slot* sums, long long n, long long lag, long long call) {
    __shared__ float coming[WARPS], own[WARPS], earlier[WARPS];
    Slot* totals = sums + gridDim.x;
    const int ahead = take_ticket(), tile = ahead - lag, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int first = warp * ROWS * 128 + 4 * lane;
    const long long start = (long long)tile * TILE, start_ahead = (long long)ahead * TILE;
    const int size = tile < 0 ? 0 : min(n - start, (long long)TILE);

    float4 next[ROWS], rows[ROWS];
    load(next, x + start_ahead, first, min(n - start_ahead, (long long)TILE), false);
    load(rows, x + start, first, size, true);
    const float seen = warp_sum(look_back(sums, totals, tile, call));
    const float own_sum = rows_sum(rows), next_sum = rows_sum(next);
    if (lane == 0) coming[warp] = next_sum, own[warp] = own_sum, earlier[warp] = seen;
    __syncthreads();

    const float warps = lane < WARPS ? own[lane] : 0, before = warp_sum(lane < WARPS ? earlier[lane] : 0);
    if (warp == 0) {
        const float sum = warp_sum(lane < WARPS ? coming[lane] : 0), total = before + warp_sum(warps);
        if (lane == 0) post(sums + ahead, sum, call);
        if (lane == 0 && tile >= 0) post(totals + tile, total, call);
    }
    if (tile < 0) return;
    float carry = before + warp_sum(lane < warp ? warps : 0);
    out += start + first;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        const float4 v = scan_row(rows[row], carry);
        if (size == TILE) store(out + 128 * row, v);
        else store_tail(out + 128 * row, size - first - 128 * row, v);
    }
}
"""
DEFINES = {"THREADS": THREADS, "ROWS": ROWS, "EVICT_OUTPUT": EVICT_OUTPUT}
TILE = THREADS * ROWS * 4
scan_tiles = compile_cuda(SOURCE, "scan_tiles", **DEFINES)
slots = torch.zeros(1 << 19, dtype=torch.int64, device="cuda")
calls = 0


def custom_kernel(data):
    global slots, calls
    x, out = data
    n = x.numel()
    tiles = -(-n // TILE)
    lag = min(tiles, (LAG_MB << 18) // TILE)
    if 2 * (tiles + lag) > slots.numel():
        slots = slots.new_zeros(2 * (tiles + lag))
    calls += 1
    scan_tiles(tiles + lag, THREADS, x, out, slots, n, lag, calls)
    return out


# EVOLVE-BLOCK-END
