"""One launch with no fence: one atomic adds to a bin and takes a ticket, and the last writes the bin out."""

from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
THREADS = 512  # knob: 256, 512, 1024
BLOCKS = 128  # knob: 128, 256
SPREAD = 4  # knob: 4, 16, 144
POLICY = ""  # knob: "", ".cs", ".nc.L1::no_allocate"
LOADS = -(-655_360 // (BLOCKS * THREADS))  # 10 MiB in flight at once.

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

// A total has the count in its low 48 bits, and above them the blocks that have added to it.
// Every four totals lie SPREAD words from the next four, so that more slices of L2 share the atomics.
constexpr unsigned long long TICKET = 1ull << 48;
__device__ __align__(128) unsigned long long totals[64 * SPREAD];

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS / 128)
histogram(const uint4* x, unsigned long long* out, long long n) {
    const int bin = threadIdx.x;
    unsigned long long* total = totals + bin % 256 / 4 * SPREAD + bin % 4;
    if (blockIdx.x == 0 && bin < 256) asm volatile("prefetch.global.L2 [%0];" ::"l"(total));
    count_tiles(x, n, blockIdx.x, gridDim.x);
    __syncthreads();
    if (bin >= 256) return;
    const unsigned long long mine = TICKET + row_sum(bin), sum = atomicAdd(total, mine) + mine;
    if (sum / TICKET == gridDim.x) {
        out[bin] = sum % TICKET;
        *total = 0;  // For the next call.
    }
}
"""
histogram = compile_cuda(
    SOURCE, "histogram", THREADS=THREADS, BLOCKS=BLOCKS, LOADS=LOADS, SPREAD=SPREAD, POLICY=POLICY
)


def custom_kernel(data):
    x, out = data
    n = x.numel() // 16
    histogram(min(BLOCKS, -(-n // (THREADS * LOADS))), THREADS, x, out, n)
    return out


# EVOLVE-BLOCK-END
