"""Its CUDA names a variable that does not exist."""

# status = "compile_error"
# reason = "kernel.cu\\(1\\): error: identifier \"total\" is undefined"

from cuda.bindings import nvrtc

_, program = nvrtc.nvrtcCreateProgram(
    b"__global__ void f(float* out) { *out = total; }", b"kernel.cu", 0, [], []
)
if nvrtc.nvrtcCompileProgram(program, 0, [])[0]:
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    raise RuntimeError(log.decode().rstrip("\0"))
