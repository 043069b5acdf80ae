"""Each thread turns four pixels gray: three loads of 16 bytes, and one store."""

from evolve_cuda import compile_cuda

# EVOLVE-BLOCK-START
THREADS = 256  # knob: 128, 256, 512, 1024
COALESCE = 0  # knob: 0, 1
LOAD = ""  # knob: "", ".cs", ".nc.L1::no_allocate"
STORE = ""  # knob: "", ".cs"

SOURCE = r"""
__device__ __forceinline__ float4 load(const float4* p) {
    float4 v;
    asm volatile("ld.global" LOAD ".v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(p));
    return v;
}

__device__ __forceinline__ float gray(float r, float g, float b) {
    return 0.2989f * r + 0.5870f * g + 0.1140f * b;
}

extern "C" __global__ void __launch_bounds__(THREADS)
to_gray(const float4* image, float4* out, long long quads) {
    const int lane = threadIdx.x % 32;
    const long long quad = (long long)blockIdx.x * THREADS + threadIdx.x, first = quad - lane;
    float4 v[3];
    if (COALESCE && first + 32 <= quads) {
        // The warp reads whole lines, each once, and deals the pixels out through shared memory.
        __shared__ float4 tables[THREADS / 32][96];
        float4* table = tables[threadIdx.x / 32];
        for (int i = 0; i < 3; i++) v[i] = load(image + 3 * first + 32 * i + lane);
        for (int i = 0; i < 3; i++) table[32 * i + lane] = v[i];
        __syncwarp();
        for (int i = 0; i < 3; i++) v[i] = table[3 * lane + i];
    } else {
        if (quad >= quads) return;
        for (int i = 0; i < 3; i++) v[i] = load(image + 3 * quad + i);
    }
    asm volatile("st.global" STORE ".v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(out + quad),
                 "f"(gray(v[0].x, v[0].y, v[0].z)), "f"(gray(v[0].w, v[1].x, v[1].y)),
                 "f"(gray(v[1].z, v[1].w, v[2].x)), "f"(gray(v[2].y, v[2].z, v[2].w)));
}
"""
to_gray = compile_cuda(SOURCE, "to_gray", THREADS=THREADS, COALESCE=COALESCE, LOAD=LOAD, STORE=STORE)


def custom_kernel(data):
    image, out = data
    quads = out.numel() // 4  # The size is even.
    to_gray(-(-quads // THREADS), THREADS, image, out, quads)
    return out


# EVOLVE-BLOCK-END
