"""By FFT, and then the few outputs near zero once more, rounded as cuDNN rounds them.

The FFT is nearer the truth than cuDNN is. Only near zero is the tolerance less than cuDNN's own error.
"""

import torch
from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
TILE = 64  # knob: 64, 96
ROWS = 57  # knob: 57, 113
WARPS = 8  # knob: 4, 8, 16
SHARED_KB = torch.cuda.get_device_properties().shared_memory_per_multiprocessor // 1024 - 1
ROWS_FIT = min(ROWS, SHARED_KB - 8 - 31)  # A row takes 1 KB. The taps take 8, and strips overlap by 31 rows.
SLOTS = -(-ROWS_FIT * 2 // (3 * WARPS))  # Enough that one pass nearly always suffices.
MARGIN = 2900  # A smaller margin is faster, and wrong on more inputs.

SOURCE = r"""
// Starts a copy of `count` floats to shared memory, shared among the block.
__device__ __forceinline__ void stage(float* to, const float* from, int count) {
    for (int i = 4 * threadIdx.x; i < count; i += 4 * blockDim.x)
#if __CUDA_ARCH__ >= 800
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     ::"r"((unsigned)__cvta_generic_to_shared(to + i)), "l"(from + i) : "memory");
#else
        *(float4*)(to + i) = *(const float4*)(from + i);
#endif
}

__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

// A block has ROWS rows of two filters' outputs, with WARPS warps for each filter. A lane takes only outputs
// whose window starts in its own bank, so the scattered reads of the strip never conflict.
extern "C" __global__ void __launch_bounds__(64 * WARPS)
redo(const float* x, const float* weights, const bool* near, float* out,
     long long channels_, long long size_) {
    extern __shared__ __align__(16) float both_taps[];
    float* strip = both_taps + 2048;
    const int channels = channels_, size = size_, width = size - 31, lane = threadIdx.x % 32;
    const int half = threadIdx.x / 32 / WARPS, warp = threadIdx.x / 32 % WARPS;
    const int filter = blockIdx.x % (channels / 2) * 2 + half, top = blockIdx.x / (channels / 2) * ROWS;
    const int rows = min(ROWS, width - top), origin = (filter * width + top) * width;
    float* taps = both_taps + half * 1024;
    for (int done = 0;; done += WARPS * SLOTS) {
        // The outputs of this bank that earlier passes left are dealt to the warps in turn.
        int starts[SLOTS], found = -done, mine = 0;
#pragma unroll
        for (int slot = 0; slot < SLOTS; slot++) starts[slot] = lane;
        for (int at = lane; at < rows * size; at += 32) {
            if (at % size >= width || !near[origin + at / size * width + at % size]) continue;
            if (found >= 0 && found % WARPS == warp && mine < SLOTS) {
#pragma unroll
                for (int slot = 0; slot < SLOTS; slot++) starts[slot] = slot == mine ? at : starts[slot];
                mine++;
            }
            found++;
        }
        if (!__syncthreads_or(mine)) return;
#if __CUDA_ARCH__ >= 800
        const int used = __reduce_max_sync(~0u, mine);
#else
        int used = mine;
        for (int step = 16; step; step /= 2) used = max(used, __shfl_xor_sync(~0u, used, step));
#endif
        float sums[SLOTS] = {};
        for (int channel = 0; channel < channels; channel++) {
            stage(strip, x + (channel * size + top) * size, (rows + 31) * size);
            const float* pair = weights + ((filter - half) * channels + channel) * 1024;
            for (int f = 0; f < 2; f++) stage(both_taps + f * 1024, pair + f * channels * 1024, 1024);
            await_copies();
#pragma unroll 1
            for (int r = 0; r < 32 && used; r++) {
                float4 w[8];
#pragma unroll
                for (int i = 0; i < 8; i++) w[i] = ((const float4*)taps)[8 * r + i];
#pragma unroll
                for (int slot = 0; slot < SLOTS; slot++) {
                    if (slot >= used) break;
                    const float* v = strip + starts[slot] + r * size;
#pragma unroll
                    for (int i = 0; i < 8; i++, v += 4) {
                        sums[slot] = fmaf(v[1], w[i].y, fmaf(v[0], w[i].x, sums[slot]));
                        sums[slot] = fmaf(v[3], w[i].w, fmaf(v[2], w[i].z, sums[slot]));
                    }
                }
            }
            __syncthreads();
        }
#pragma unroll
        for (int slot = 0; slot < SLOTS; slot++)
            if (slot < mine) out[origin + starts[slot] / size * width + starts[slot] % size] = sums[slot];
        if (!__syncthreads_or(found > WARPS * SLOTS)) return;
    }
}
"""
SIZES = range(64, 257, 4)  # Rows are copied 16 bytes at a time, and a strip of them has to fit.
SHARED = 4 * (2048 + (ROWS_FIT + 31) * SIZES[-1])
redo = compile_cuda(SOURCE, "redo", shared=SHARED, ROWS=ROWS_FIT, WARPS=WARPS, SLOTS=SLOTS)

torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.deterministic = True


def by_fft(image, weights, out):
    """In overlapping tiles, which keeps the filters' spectra small. Each frequency is one matrix product."""
    channels, width, step = len(image), out.shape[2], TILE - 31
    count = -(-width // step)
    padded = torch.nn.functional.pad(image, (0, count * step - width) * 2)
    tiles = torch.fft.rfft2(padded.unfold(1, TILE, step).unfold(2, TILE, step))
    tiles = tiles.reshape(channels * count**2, -1).T.contiguous().view(-1, channels, count**2)
    # As products with the DFT matrix, the filters' transforms skip the padding and end frequency first.
    dft = torch.fft.ifft(torch.eye(TILE, 32, device=image.device), dim=0, norm="forward")
    filters = weights.view(-1, 1024).T.contiguous().view(32, 32, -1).to(dft.dtype)
    filters = torch.bmm(dft[: TILE // 2 + 1].expand(32, -1, -1), filters)
    filters = torch.mm(dft, filters.view(32, -1)).view(-1, channels, channels)
    spectra = torch.bmm(filters, tiles).view(TILE, -1, channels, count, count).permute(2, 3, 4, 0, 1)
    tiles = torch.fft.irfft2(spectra.contiguous(), (TILE, TILE))[..., :step, :step]
    out.copy_(tiles.transpose(2, 3).reshape(channels, count * step, -1)[:, :width, :width])


def custom_kernel(data):
    x, weights, out = data
    channels, size, width = x.shape[1], x.shape[3], out.shape[3]
    if weights.shape[3] != 32 or size not in SIZES:  # For smaller filters, cuDNN may add in another order.
        return torch.nn.functional.conv2d(x, weights)
    for image, into in zip(x, out, strict=True):
        by_fft(image, weights, into)
        # The error of a chain of n FMAs grows as sqrt(n) roundings of a typical output.
        near = into.abs() < into.std() * (MARGIN * 2**-24 * (channels * 1024) ** 0.5)
        redo(channels // 2 * -(-width // ROWS_FIT), 64 * WARPS, image, weights, near, into, channels, size)
    return out


# EVOLVE-BLOCK-END
