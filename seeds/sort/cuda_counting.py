"""A counting sort: count each distinct float, then write each out that many times.

It reads and writes the keys once. Keys that span too many floats for its table go to torch.sort.
"""

import functools

import torch
from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
THREADS = 1024  # knob: 512, 1024
LOADS = 2  # knob: 2, 4
CHUNK = 65536  # knob: 32768, 49152, 65536, 98304, 131072
WINDOW = 24576  # knob: 12288, 16384, 24576, 49152
GROUP = 2048  # knob: 1024, 2048, 4096
WRITERS = 256  # knob: 128, 256, 512

TABLE = 1 << 26  # Counters, which is enough for eight powers of two. Key k has counter k % TABLE.
SLICE = 1 << 16  # The most keys that one block writes, however many are equal.

SOURCE = r"""
constexpr unsigned GROUPS = TABLE / GROUP;

#if __CUDA_ARCH__ < 800  // These GPUs have no instruction that reduces a warp.
template <class Join> __device__ __forceinline__ unsigned reduce(unsigned mask, unsigned value, Join join) {
    for (int step = 16; step; step /= 2) value = join(value, __shfl_xor_sync(mask, value, step));
    return value;
}
#define __reduce_add_sync(mask, value) reduce(mask, value, [](unsigned a, unsigned b) { return a + b; })
#define __reduce_min_sync(mask, value) reduce(mask, value, [](unsigned a, unsigned b) { return min(a, b); })
#define __reduce_max_sync(mask, value) reduce(mask, value, [](unsigned a, unsigned b) { return max(a, b); })
#endif

// Unsigned keys that are in the same order as the floats, and back.
__device__ __forceinline__ unsigned encode(unsigned bits) { return bits ^ ((int)bits >> 31 | 1u << 31); }
__device__ __forceinline__ unsigned decode(unsigned key) { return key ^ ((int)~key >> 31 | 1u << 31); }

// The sum over the threads before this one.
__device__ __forceinline__ unsigned block_scan(unsigned value) {
    __shared__ unsigned warps[32];
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    unsigned through = value;
    for (int step = 1; step < 32; step *= 2) {
        const unsigned below = __shfl_up_sync(~0u, through, step);
        if (lane >= step) through += below;
    }
    __syncthreads();
    if (lane == 31) warps[warp] = through;
    __syncthreads();
    return __reduce_add_sync(~0u, lane < warp ? warps[lane] : 0) + through - value;
}

// Widens each thread's range to the whole block's.
__device__ __forceinline__ void block_range(unsigned& low, unsigned& high) {
    __shared__ unsigned lows[THREADS / 32], highs[THREADS / 32];
    low = __reduce_min_sync(~0u, low), high = __reduce_max_sync(~0u, high);
    __syncthreads();
    if (threadIdx.x % 32 == 0) lows[threadIdx.x / 32] = low, highs[threadIdx.x / 32] = high;
    __syncthreads();
    low = __reduce_min_sync(~0u, lows[threadIdx.x % (THREADS / 32)]);
    high = __reduce_max_sync(~0u, highs[threadIdx.x % (THREADS / 32)]);
}

// Between calls the counters and the totals of their groups are zero, and the range is empty.
__device__ unsigned totals[GROUPS], lowest = ~0u, highest;
__device__ unsigned first_group, group_count, job_count;
struct alignas(16) Job { unsigned group, start, from, to; };  // Write from..to of a group that has `start`.

// A block counts in shared memory, in a window round a sample of its chunk. Other keys go to the table.
extern "C" __global__ void __launch_bounds__(THREADS, 2048 / THREADS / (LOADS / 2))
count(const unsigned* x, unsigned* counters, long long n) {
    extern __shared__ unsigned window[];
    x += (long long)blockIdx.x * CHUNK;
    const int size = min(n - (long long)blockIdx.x * CHUNK, (long long)CHUNK);
    unsigned low = encode(x[threadIdx.x % 128 * (size - 1) / 127]), high = low;
    for (int i = threadIdx.x; i < WINDOW / 4; i += THREADS) ((uint4*)window)[i] = make_uint4(0, 0, 0, 0);
    block_range(low, high);
    const unsigned base = (low + (high - low) / 2 - WINDOW / 2 + 128) & ~255u;
    auto tally = [&](unsigned bits) {
        const unsigned key = encode(bits);
        low = min(low, key), high = max(high, key);
        if (key - base < WINDOW) atomicAdd(window + (key - base), 1);
        else atomicAdd(counters + key % TABLE, 1), atomicAdd(totals + key % TABLE / GROUP, 1);
    };
    if (high - low < TABLE) {  // Or else the sample has already shown that the table is too small.
        int done = 0;
        for (; done + 4 * LOADS * THREADS <= size; done += 4 * LOADS * THREADS) {
            const uint4* p = (const uint4*)(x + done) + threadIdx.x;
            uint4 v[LOADS];
#pragma unroll
            for (int i = 0; i < LOADS; i++) v[i] = __ldcs(p + i * THREADS);
#pragma unroll
            for (int i = 0; i < LOADS; i++) tally(v[i].x), tally(v[i].y), tally(v[i].z), tally(v[i].w);
        }
        for (int i = done + threadIdx.x; i < size; i += THREADS) tally(x[i]);
    }
    block_range(low, high);
    if (threadIdx.x == 0) atomicMin(&lowest, low), atomicMax(&highest, high);
    for (int run = threadIdx.x / 32 * 256; run < WINDOW; run += THREADS * 8) {  // A run lies in one group.
        const unsigned place = (base + run) % TABLE, lane = threadIdx.x % 32;
        unsigned sum = 0;
#pragma unroll
        for (int i = 0; i < 256; i += 32) {
            const unsigned seen = window[run + i + lane];
            if (seen) atomicAdd(counters + place + lane + i, seen);
            sum += seen;
        }
        sum = __reduce_add_sync(~0u, sum);
        if (lane == 0 && sum) atomicAdd(totals + place / GROUP, sum);
    }
}

// One block finds where each group's keys go, and tells the host whether two keys might share a counter.
extern "C" __global__ void __launch_bounds__(1024) plan(Job* jobs, int* too_wide) {
    const unsigned first = lowest / GROUP, groups = highest / GROUP - first + 1;
    const unsigned each = groups > GROUPS ? 0 : (groups + 1023) / 1024;
    const unsigned begin = first + threadIdx.x * each, end = min(begin + each, first + groups);
    unsigned keys = 0, slices = 0;
#pragma unroll 8
    for (unsigned group = begin; group < end; group++)
        keys += totals[group % GROUPS], slices += (totals[group % GROUPS] + SLICE - 1) / SLICE;
    unsigned start = block_scan(keys), job = block_scan(slices);
    for (unsigned group = begin; group < end; group++) {
        const unsigned stop = start + totals[group % GROUPS];
        for (unsigned from = start; from < stop; from += SLICE)
            jobs[job++] = {group, start, from, min(from + SLICE, stop)};
        start = stop;
    }
    if (threadIdx.x < 1023) return;
    first_group = first, group_count = min(groups, GROUPS), job_count = job;
    lowest = ~0u, highest = 0;
    *too_wide = groups > GROUPS;
}

// Each thread searches a group's running counts for the key of one place, and walks on to the next three.
extern "C" __global__ void __launch_bounds__(WRITERS)
expand(const unsigned* counters, const Job* jobs, unsigned* out) {
    constexpr int EACH = GROUP / WRITERS / 4;
    __shared__ uint4 quads[GROUP / 4];
    const unsigned* ends = (const unsigned*)quads;
    for (unsigned number = blockIdx.x; number < job_count; number += gridDim.x) {
        const Job job = jobs[number];
        uint4 c[EACH];
        unsigned sum = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            c[i] = ((const uint4*)(counters + job.group % GROUPS * GROUP))[threadIdx.x * EACH + i];
            c[i].x += sum, c[i].y += c[i].x, c[i].z += c[i].y, sum = c[i].w += c[i].z;
        }
        const unsigned at = job.start + block_scan(sum);  // Its barriers also end the last job's reads.
#pragma unroll
        for (int i = 0; i < EACH; i++)
            quads[threadIdx.x * EACH + i] = make_uint4(at + c[i].x, at + c[i].y, at + c[i].z, at + c[i].w);
        __syncthreads();
        for (unsigned place = (job.from & ~31u) + 4 * threadIdx.x; place < job.to; place += 4 * WRITERS) {
            const unsigned* end = ends;
#pragma unroll
            for (int step = GROUP / 2; step; step /= 2)
                if (end[step - 1] <= place) end += step;
            unsigned v[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                while (i && *end <= min(place + i, job.to - 1)) end++;
                v[i] = decode(job.group * GROUP + (unsigned)(end - ends));
            }
            if (place >= job.from && place + 4 <= job.to) {
                *(uint4*)(out + place) = make_uint4(v[0], v[1], v[2], v[3]);
            } else {
#pragma unroll
                for (int i = 0; i < 4; i++)
                    if (place + i >= job.from && place + i < job.to) out[place + i] = v[i];
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(256) clear(uint4* counters) {
    for (unsigned number = blockIdx.x; number < group_count; number += gridDim.x) {
        const unsigned group = (first_group + number) % GROUPS;
        for (int i = threadIdx.x; i < GROUP / 4; i += 256)
            counters[group * (GROUP / 4) + i] = make_uint4(0, 0, 0, 0);
        if (threadIdx.x == 0) totals[group] = 0;
    }
}
"""
CARD = torch.cuda.get_device_properties()
WINDOW_FITS = min(WINDOW, (CARD.shared_memory_per_multiprocessor - 2048) // 1024 * 256)
COUNTING = {"THREADS": THREADS, "LOADS": LOADS, "CHUNK": CHUNK, "WINDOW": WINDOW_FITS, "TABLE": TABLE}
DEFINES = {"GROUP": GROUP, "WRITERS": WRITERS, "SLICE": SLICE, **COUNTING}
count, plan, expand, clear = compile_cuda(
    SOURCE, "count", "plan", "expand", "clear", shared={"count": 4 * WINDOW_FITS}, **DEFINES
)
COUNTERS = torch.zeros(TABLE, dtype=torch.int32, device="cuda")
JOBS = torch.empty(TABLE // GROUP + (1 << 31) // SLICE, 4, dtype=torch.int32, device="cuda")


@functools.cache
def mailbox():
    """The card writes to it, so the host learns of the range while the keys are being written."""
    return torch.zeros(1, dtype=torch.int32, pin_memory=True), torch.cuda.Event()


def custom_kernel(data):
    x, out = data
    n = x.numel()
    too_wide, planned = mailbox()
    count(-(-n // CHUNK), THREADS, x, COUNTERS, n)
    plan(1, 1024, JOBS, too_wide)
    planned.record()
    expand(n // (8 * GROUP) + CARD.multi_processor_count, WRITERS, COUNTERS, JOBS, out)
    clear(8 * CARD.multi_processor_count, 256, COUNTERS)
    planned.synchronize()
    return torch.sort(x).values if too_wide.item() else out


# EVOLVE-BLOCK-END
