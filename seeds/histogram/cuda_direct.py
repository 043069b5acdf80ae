"""One launch: a spare block clears the output while the others count, and they then add straight to it."""

from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
THREADS = 640  # knob: 256, 320, 512, 640
BLOCKS = 128  # knob: 80, 128, 256
POLICY = ".cs"  # knob: "", ".cs", ".nc.L1::no_allocate"
LOADS = min(20, -(-655_360 // (BLOCKS * THREADS)))  # 10 MiB in flight at once, as far as registers allow.

SOURCE = r"""
// Each lane has its own column of the table, and so its own bank: no data can cause a conflict.
__shared__ uint4 table[256 * 8];

__device__ __forceinline__ void load(uint4 (&v)[LOADS], const uint4* x, int first, int n) {
#pragma unroll
    for (int i = 0; i < LOADS; i++)
        if (first + i * THREADS < n)
            asm volatile("ld.global" POLICY ".v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(v[i].x), "=r"(v[i].y), "=r"(v[i].z), "=r"(v[i].w)
                         : "l"(x + first + i * THREADS));
}

// One dot product picks a byte, scales it to its row and adds the column.
__device__ __forceinline__ void count(unsigned word) {
    const unsigned column = __cvta_generic_to_shared(table) + threadIdx.x % 32 * 4;
#pragma unroll
    for (int byte = 0; byte < 4; byte++)
        asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(__dp4a(word, 128u << 8 * byte, column)) : "memory");
}

// Counts this block's tiles of the n vectors. The table is cleared while the first loads are in flight.
__device__ __forceinline__ void count_tiles(const uint4* x, int n, int block, int blocks) {
    uint4 v[LOADS];
    int first = block * THREADS * LOADS + threadIdx.x;
    load(v, x, first, n);
    for (int i = threadIdx.x; i < 256 * 8; i += THREADS) table[i] = make_uint4(0, 0, 0, 0);
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
    while (true) {
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (first + i * THREADS < n) count(v[i].x), count(v[i].y), count(v[i].z), count(v[i].w);
        if ((first += blocks * THREADS * LOADS) >= n) return;
        load(v, x, first, n);
    }
}

// Neighbours start at different columns, which keeps them in different banks.
__device__ __forceinline__ unsigned row_sum(int bin) {
    unsigned sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const uint4 v = table[8 * bin + (bin + i) % 8];
        sum += (v.x + v.y) + (v.z + v.w);
    }
    return sum;
}

__device__ long long cleared;  // The latest call for which `out` has been set to zero.

// A block has one warp beyond THREADS. It waits for `cleared`, which so costs the others no time.
extern "C" __global__ void __launch_bounds__(THREADS + 32, BLOCKS > 128 ? 2 : 1)
histogram(const uint4* x, unsigned long long* out, long long n, long long call) {
    if (blockIdx.x == 0) {
        if (threadIdx.x < 256) out[threadIdx.x] = 0;
        __syncthreads();
        if (threadIdx.x == 0)
            asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(&cleared), "l"(call) : "memory");
        return;
    }
    if (threadIdx.x < THREADS) {
        count_tiles(x, n, blockIdx.x - 1, gridDim.x - 1);
    } else {
        long long seen;
        do asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(seen) : "l"(&cleared) : "memory");
        while (seen != call);
    }
    __syncthreads();
    if (threadIdx.x < 256) atomicAdd(out + threadIdx.x, (unsigned long long)row_sum(threadIdx.x));
}
"""
histogram = compile_cuda(SOURCE, "histogram", THREADS=THREADS, BLOCKS=BLOCKS, LOADS=LOADS, POLICY=POLICY)
calls = 0


def custom_kernel(data):
    global calls
    x, out = data
    n = x.numel() // 16
    calls += 1
    histogram(1 + min(BLOCKS, -(-n // (THREADS * LOADS))), THREADS + 32, x, out, n, calls)
    return out


# EVOLVE-BLOCK-END
