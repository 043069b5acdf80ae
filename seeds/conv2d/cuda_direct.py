"""A direct convolution that rounds as cuDNN does: one chain of FMAs over channel, row and column."""

# Needs compute capability 8.0 or later, for `cp.async` and over 64 KB of shared memory.

import torch
from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
THREADS = 128  # knob: 128, 256
PIXELS = 9  # knob: 9, 15
FILTERS = 8  # knob: 4, 8

SOURCE = r"""
// Starts a copy of `count` floats to shared memory, shared among the block.
__device__ __forceinline__ void stage(float* to, const float* from, int count) {
    for (int i = 4 * threadIdx.x; i < count; i += 4 * blockDim.x)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     ::"r"((unsigned)__cvta_generic_to_shared(to + i)), "l"(from + i) : "memory");
}

__device__ __forceinline__ void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// A thread has a run of PIXELS outputs for each of FILTERS filters, so one window of the input serves them
// all. PIXELS is odd, which keeps a warp's windows in different banks.
extern "C" __global__ void __launch_bounds__(THREADS)
convolve(const float* x, const float* weights, float* out, long long channels_, long long size_) {
    extern __shared__ __align__(16) float taps[];
    float* strip = taps + FILTERS * 1024;
    const int channels = channels_, size = size_, width = size - 31, runs = (width + PIXELS - 1) / PIXELS;
    const int groups = (channels + FILTERS - 1) / FILTERS, filter = blockIdx.x % groups * FILTERS;
    const int start = blockIdx.x / groups * THREADS, run = min(start + (int)threadIdx.x, width * runs - 1);
    const int top = start / runs, rows = min((start + THREADS - 1) / runs, width - 1) - top + 32;
    const int row = run / runs, column = run % runs * PIXELS;
    float sums[FILTERS][PIXELS] = {};
    for (int channel = 0; channel < channels; channel++) {
        __syncthreads();
        stage(strip, x + (channel * size + top) * size, rows * size);
        for (int f = 0; f < FILTERS; f++) {
            const int source = min(filter + f, channels - 1) * channels + channel;
            stage(taps + f * 1024, weights + source * 1024, 1024);
        }
        await_copies();
#pragma unroll 1
        for (int r = 0; r < 32; r++) {
            float window[PIXELS + 31];
#pragma unroll
            for (int i = 0; i < PIXELS + 31; i++) window[i] = strip[(row - top + r) * size + column + i];
#pragma unroll
            for (int s = 0; s < 32; s += 4)
#pragma unroll
                for (int f = 0; f < FILTERS; f++) {
                    const float4 four = *(const float4*)(taps + f * 1024 + r * 32 + s);
                    const float w[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
                    for (int i = 0; i < 4; i++)
#pragma unroll
                        for (int p = 0; p < PIXELS; p++)
                            sums[f][p] = fmaf(window[s + i + p], w[i], sums[f][p]);
                }
        }
    }
    if (start + threadIdx.x >= width * runs) return;
#pragma unroll
    for (int f = 0; f < FILTERS; f++)
#pragma unroll
        for (int p = 0; p < PIXELS; p++)
            if (filter + f < channels && column + p < width)
                out[((filter + f) * width + row) * width + column + p] = sums[f][p];
}
"""
SIZES = range(128, 257, 4)  # Rows are copied 16 bytes at a time, and a strip of them has to fit.
STRIP = max(size * (THREADS // -(-(size - 31) // PIXELS) + 33) for size in SIZES) + PIXELS
convolve = compile_cuda(
    SOURCE, "convolve", shared=4 * (FILTERS * 1024 + STRIP), THREADS=THREADS, PIXELS=PIXELS, FILTERS=FILTERS
)

torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.deterministic = True


def custom_kernel(data):
    x, weights, out = data
    channels, size, width = x.shape[1], x.shape[3], out.shape[3]
    if weights.shape[3] != 32 or size not in SIZES:  # For smaller filters, cuDNN may add in another order.
        return torch.nn.functional.conv2d(x, weights)
    blocks = -(-width * -(-width // PIXELS) // THREADS) * -(-channels // FILTERS)
    for image, into in zip(x, out, strict=True):
        convolve(blocks, THREADS, image, weights, into, channels, size)
    return out


# EVOLVE-BLOCK-END
