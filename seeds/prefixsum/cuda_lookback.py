"""One pass: a tile waits in shared memory while each thread looks back at one earlier tile."""

import ctypes
import json

import torch
from cuda.bindings import driver, nvrtc


def checked(error, *values):
    if error:
        raise RuntimeError(error.name)
    return values[0] if values else None


def build(source, name, shared=0, **defines):
    """Compile for this card with NVRTC. Returns launch(blocks, threads, *tensors_and_ints)."""
    torch.zeros(1, device="cuda")  # Makes torch's context the current one.
    target = "--gpu-architecture=sm_{}{}".format(*torch.cuda.get_device_capability())
    source = "".join(f"#define {key} {json.dumps(value)}\n" for key, value in defines.items()) + source
    program = checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    if nvrtc.nvrtcCompileProgram(program, 1, [target.encode()])[0]:
        log = bytes(checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, log)
        raise RuntimeError(log.decode().rstrip("\0"))
    cubin = bytes(checked(*nvrtc.nvrtcGetCUBINSize(program)))
    nvrtc.nvrtcGetCUBIN(program, cubin)
    function = checked(*driver.cuModuleGetFunction(checked(*driver.cuModuleLoadData(cubin)), name.encode()))
    if shared:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(*driver.cuFuncSetAttribute(function, limit, shared))

    def launch(blocks, threads, *arguments):  # Every parameter is 64 bits wide.
        values = tuple(a if isinstance(a, int) else a.data_ptr() for a in arguments)
        packed = (values, (ctypes.c_longlong,) * len(values))
        checked(*driver.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, 0, packed, 0))

    return launch


# EVOLVE-BLOCK-START
THREADS = 256  # knob: 128, 256, 512
TILE_KB = 32  # knob: 32, 48, 72
HELD_KB = 228  # knob: 128, 228
PAUSE_NS = 0  # knob: 0, 200
EVICT_OUTPUT = 0  # knob: 0, 1

SOURCE = r"""
constexpr int TILE = TILE_KB * 256, WARPS = THREADS / 32, ROWS = TILE / (4 * THREADS);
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

// A copy that needs no register, so shared memory alone limits the bytes in flight.
__device__ __forceinline__ void fetch(float4* to, const float* from) {
    const unsigned address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}

// All that comes before a tile is the sums of the last THREADS - 1 tiles, and the running total of the one
// before those. So the look-back is one step wide, and the chain of totals advances THREADS tiles a link.
__device__ __forceinline__ float look_back(volatile Slot* sums, volatile Slot* totals, int tile, int call) {
    const int earlier = tile - 1 - (int)threadIdx.x;
    if (earlier < 0) return 0;
    volatile Slot* slot = (threadIdx.x == THREADS - 1 ? totals : sums) + earlier;
    Slot seen;
    while ((seen = *slot) >> 32 != call)
        if (PAUSE_NS) __nanosleep(PAUSE_NS);
    return __uint_as_float(seen);
}

extern "C" __global__ void __launch_bounds__(THREADS)
scan_tiles(const float* x, float* out, Slot* sums, long long n, long long call) {
    extern __shared__ float4 held[];
    __shared__ float own[WARPS], earlier[WARPS];
    Slot* totals = sums + gridDim.x;
    const int tile = take_ticket(), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int first = warp * ROWS * 32 + lane;  // A thread reads back only what it fetched.
    const long long start = (long long)tile * TILE;
    const int size = min(n - start, (long long)TILE);
    x += start, out += start;

    if (size == TILE) {
#pragma unroll
        for (int row = 0; row < ROWS; row++) fetch(held + first + 32 * row, x + 4 * (first + 32 * row));
        asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
#pragma unroll 1
        for (int i = first; i < first + 32 * ROWS; i += 32) held[i] = load_tail(x + 4 * i, size - 4 * i);
    }
    float sum = 0;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        const float4 v = held[first + 32 * row];
        sum += (v.x + v.y) + (v.z + v.w);
    }
    sum = warp_sum(sum);
    if (lane == 0) own[warp] = sum;
    __syncthreads();

    const float warps = lane < WARPS ? own[lane] : 0, tile_sum = warp_sum(warps);
    if (threadIdx.x == 0) post(sums + tile, tile_sum, call);
    float carry = warp_sum(lane < warp ? warps : 0);
    sum = warp_sum(look_back(sums, totals, tile, call));
    if (lane == 0) earlier[warp] = sum;
    __syncthreads();

    const float before = warp_sum(lane < WARPS ? earlier[lane] : 0);
    if (threadIdx.x == 0) post(totals + tile, before + tile_sum, call);
    carry += before;
    if (size == TILE) {
#pragma unroll
        for (int row = 0; row < ROWS; row++)
            store(out + 4 * (first + 32 * row), scan_row(held[first + 32 * row], carry));
    } else {
#pragma unroll 1
        for (int i = first; i < first + 32 * ROWS; i += 32)
            store_tail(out + 4 * i, size - 4 * i, scan_row(held[i], carry));
    }
}
"""
DEFINES = {"THREADS": THREADS, "TILE_KB": TILE_KB, "PAUSE_NS": PAUSE_NS, "EVICT_OUTPUT": EVICT_OUTPUT}

# Shared memory that goes unused caps the tiles on an SM at about HELD_KB.
PER_SM = torch.cuda.get_device_properties().shared_memory_per_multiprocessor
SHARED = max(TILE_KB * 1024, PER_SM // (round(HELD_KB / TILE_KB) + 1))
scan_tiles = build(SOURCE, "scan_tiles", SHARED, **DEFINES)
slots = torch.zeros(1 << 17, dtype=torch.int64, device="cuda")
calls = 0


def custom_kernel(data):
    global slots, calls
    x, out = data
    n = x.numel()
    tiles = -(-n // (TILE_KB * 256))
    if 2 * tiles > slots.numel():
        slots = slots.new_zeros(2 * tiles)
    calls += 1
    scan_tiles(tiles, THREADS, x, out, slots, n, calls)
    return out


# EVOLVE-BLOCK-END
