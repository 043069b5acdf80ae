"""Persistent blocks: a warp feeds a ring of tiles by TMA, and two warpgroups multiply them."""

# Needs compute capability 9.0, for `wgmma`.

import functools

import torch
from cuda.bindings import driver
from evolve_cuda import checked, compile_cuda

# EVOLVE-BLOCK-START
CLUSTER = 2  # knob: 1, 2
GROUP = 8  # knob: 2, 4, 8, 16
STORE = "evict_normal"  # knob: "evict_normal", "evict_first"
PROMOTION = 128  # knob: 128, 256
STAGES = 4

SOURCE = r"""
// A block's tile is 128 x 256, in steps of 64 along k. The blocks of a cluster lie one above the other, and
// share the loads of b. In shared memory everything has rows of 64 halves, under the 128-byte swizzle.
constexpr int A_BYTES = 128 * 128, B_BOX = 64 * 128, STAGE = A_BYTES + 4 * B_BOX, OUT_BOX = 16 * 128;
struct __align__(64) Map { char opaque[128]; };
#define INLINE __device__ __forceinline__
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

INLINE void wait(unsigned barrier, int parity) {
    PTX("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
        ::"r"(barrier), "r"(parity));
}

INLINE void release(unsigned barrier) {  // Once for this warp, in each block of the cluster.
    if (threadIdx.x % 32 < CLUSTER)
        PTX("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
            "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier), "r"(threadIdx.x % 32));
}

#define FETCH "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
INLINE void fetch(unsigned to, const Map& map, int row, int column, unsigned barrier, bool for_both) {
    if (for_both)
        PTX(FETCH ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
            ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"((unsigned short)3));
    else
        PTX(FETCH " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier));
}

// Groups of 8 rows are 1,024 bytes apart, and in b the groups of 64 columns are a box apart.
INLINE unsigned long long operand(unsigned at, unsigned long long leading) {
    return (at & 0x3ffff) >> 4 | leading >> 4 << 16 | 1024ull >> 4 << 32 | 1ull << 62;
}

#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D32(i) D4(i), D4(i + 4), D4(i + 8), D4(i + 12), D4(i + 16), D4(i + 20), D4(i + 24), D4(i + 28)
#define D128 D32(0), D32(32), D32(64), D32(96)
INLINE void multiply(float (&d)[128], unsigned a, unsigned b, int add) {
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0;"
                 "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {" REGISTERS "},"
                 "%128, %129, add, 1, 1, 0, 1; }"
                 : D128 : "l"(operand(a, 16)), "l"(operand(b, B_BOX)), "r"(add));
}

INLINE unsigned halves(float low, float high) {
    unsigned both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

// A warp's 16 x 256 results leave through its two boxes in turn.
INLINE void store(const float (&d)[128], unsigned boxes, const Map& out, int row, int column) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int part = 0; part < 4; part++) {
        const unsigned box = boxes + part % 2 * OUT_BOX;
        if (lane == 0) PTX("cp.async.bulk.wait_group.read 1;" ::);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float* v = d + 32 * part + 8 * i;
            PTX("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                ::"r"(box + lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16), "r"(halves(v[0], v[1])),
                "r"(halves(v[2], v[3])), "r"(halves(v[4], v[5])), "r"(halves(v[6], v[7])));
        }
        PTX("fence.proxy.async.shared::cta;" ::);
        __syncwarp();
        if (lane == 0)
            PTX("{ .reg .b64 policy; createpolicy.fractional.L2::" STORE ".b64 policy, 1.0;"
                "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
                " [%0, {%1, %2}], [%3], policy; cp.async.bulk.commit_group; }"
                ::"l"(&out), "r"(column + 64 * part), "r"(row), "r"(box));
    }
}

// Tiles go down a band of GROUP rows before they go across, so that those in flight share their input.
INLINE int2 corner(int tile, int down, int across) {
    const int top = tile / (GROUP * across) * GROUP, height = min(down - top, GROUP);
    tile %= GROUP * across;
    return make_int2(tile / height * 256, ((top + tile % height) * CLUSTER + blockIdx.x % CLUSTER) * 128);
}

extern "C" __global__ void __launch_bounds__(288, 1) __cluster_dims__(CLUSTER, 1, 1)
matmul(const __grid_constant__ Map a, const __grid_constant__ Map b, const __grid_constant__ Map out,
       long long down, long long across, long long depth) {
    extern __shared__ char memory[];
    const unsigned ring = (__cvta_generic_to_shared(memory) + 1023) & ~1023, boxes = ring + STAGES * STAGE;
    const unsigned full = boxes + 16 * OUT_BOX, empty = full + 8 * STAGES;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), tiles = down * across, steps = depth;
    if (threadIdx.x < STAGES)
        PTX("mbarrier.init.shared.b64 [%0], 1; mbarrier.init.shared.b64 [%1], %2;"
            "fence.mbarrier_init.release.cluster;"
            ::"r"(full + 8 * threadIdx.x), "r"(empty + 8 * threadIdx.x), "n"(8 * CLUSTER));
    PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::);

    unsigned turn = 0;  // The steps so far, over all tiles.
    if (warp < 8) {
        float d[128] = {};
        for (int tile = blockIdx.x / CLUSTER; tile < tiles; tile += gridDim.x / CLUSTER) {
            const int2 at = corner(tile, down, across);
            for (int step = 0; step < steps; step++, turn++) {
                const unsigned stage = ring + turn % STAGES * STAGE, rows = stage + warp / 4 * 64 * 128;
                wait(full + turn % STAGES * 8, turn / STAGES % 2);
                PTX("wgmma.fence.sync.aligned;" : D128 :);
#pragma unroll
                for (int i = 0; i < 4; i++) multiply(d, rows + 32 * i, stage + A_BYTES + 2048 * i, step + i);
                PTX("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::);
                if (step) release(empty + (turn - 1) % STAGES * 8);
            }
            PTX("wgmma.wait_group.sync.aligned 0;" : D128 :);
            release(empty + (turn - 1) % STAGES * 8);
            store(d, boxes + warp * 2 * OUT_BOX, out, at.y + 16 * warp, at.x);
        }
        PTX("cp.async.bulk.wait_group.read 0;" ::);
    } else if (threadIdx.x % 32 == 0) {
        for (int tile = blockIdx.x / CLUSTER; tile < tiles; tile += gridDim.x / CLUSTER) {
            const int2 at = corner(tile, down, across);
            for (int step = 0; step < steps; step++, turn++) {
                const unsigned stage = ring + turn % STAGES * STAGE, barrier = full + turn % STAGES * 8;
                wait(empty + turn % STAGES * 8, turn / STAGES % 2 ^ 1);
                PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "n"(STAGE));
                fetch(stage, a, at.y, 64 * step, barrier, false);
                for (int i = blockIdx.x % CLUSTER; i < 4; i += CLUSTER)
                    fetch(stage + A_BYTES + i * B_BOX, b, 64 * step, at.x + 64 * i, barrier, CLUSTER > 1);
            }
        }
    }
    // A block stays for as long as its neighbour may signal it.
    __syncwarp();
    PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::);
}
"""
SHARED = STAGES * 49152 + 32768 + 2048  # The ring, the boxes, and room for the barriers and for alignment.
DEFINES = {"CLUSTER": CLUSTER, "GROUP": GROUP, "STORE": STORE, "STAGES": STAGES}
matmul = compile_cuda(
    SOURCE, "matmul", shared=SHARED, REGISTERS=", ".join(f"%{i}" for i in range(128)), **DEFINES
)
CLUSTERS = torch.cuda.get_device_properties().multi_processor_count // CLUSTER


@functools.lru_cache(maxsize=64)
def tensor_map(pointer, rows, columns, box_rows):
    """Tells TMA of a matrix's place and shape. It reads zeros beyond the edges, and writes nothing there."""
    u32, u64 = driver.cuuint32_t, driver.cuuint64_t
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        2,
        pointer,
        [u64(columns), u64(rows)],
        [u64(2 * columns)],
        [u32(64), u32(box_rows)],
        [u32(1), u32(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{PROMOTION}B"),
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return checked(*encoded)


def custom_kernel(data):
    a, b, out = data
    (m, k), n = a.shape, b.shape[1]
    inputs = tensor_map(a.data_ptr(), m, k, 128), tensor_map(b.data_ptr(), k, n, 64)
    output = tensor_map(out.data_ptr(), m, n, 16)
    down, across = -(-m // (128 * CLUSTER)), -(-n // 256)
    matmul(CLUSTER * min(CLUSTERS, down * across), 288, *inputs, output, down, across, -(-k // 64))
    return out


# EVOLVE-BLOCK-END
