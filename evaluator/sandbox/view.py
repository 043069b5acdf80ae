"""What a candidate may see of the machine: some folders, some devices, some variables."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

PACKAGE = Path(__file__).absolute().parents[2]
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/opt", "/sys", "/nix/store")
DEVICES = ("null", "zero", "full", "random", "urandom", "dxg", "nvidia*")
SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CUDA_HOME", "CUDA_PATH")
VARIABLES = (
    *SEARCH_PATHS,
    *("HOME", "TMPDIR", "XDG_CACHE_HOME", "LANG", "LC_ALL", "CC", "CXX", "PYTHONPATH", "EVOLVE_SANDBOX_OFF"),
    *("CUDA_VISIBLE_DEVICES", "TORCH_CUDA_ARCH_LIST", "TRITON_LIBCUDA_PATH", "TRITON_PTXAS_PATH"),
    *("OMP_NUM_THREADS", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "TORCHINDUCTOR_VEC_ISA_OK"),
    "EVOLVE_LOCK_DIR",
)
# Inductor reads these as it is imported. Its precompiled header, of 150 MB, would go to a worker's scratch
# folder, so that each worker would build it again, even for a kernel that is cached.
INDUCTOR = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}

# Finds this very package, wherever it is, without putting the folder above it in view.
BOOTSTRAP = """\
import importlib.util, runpy, sys
spec = importlib.util.spec_from_file_location("evolve", sys.argv.pop(1))
sys.modules["evolve"] = importlib.util.module_from_spec(spec)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def python_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-c", BOOTSTRAP, str(PACKAGE / "__init__.py"), module]


def clean_environment() -> dict[str, str]:
    """The judge starts with this, so no secret is in any memory that a candidate inherits."""
    kept = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    path = os.pathsep.join([kept.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    # torch's ordinary test for a GPU starts the driver, after which no forked child could use it.
    cuda = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    return kept | {"PATH": path} | cuda | INDUCTOR


def devices() -> list[Path]:
    return [path for pattern in DEVICES for path in Path("/dev").glob(pattern)]


def readable(hidden: Sequence[Path]) -> list[Path]:
    """The system, the interpreter and the compilers, even inside a hidden folder; nothing else of those."""
    hidden = [path.resolve() for path in hidden]
    needed = [*map(Path, (*SYSTEM, sys.prefix, sys.base_prefix)), PACKAGE, PACKAGE / "evaluator"]
    searched = [*sys.path, *(part for name in SEARCH_PATHS for part in os.getenv(name, "").split(os.pathsep))]
    searched += [str(Path(tool).resolve().parents[1]) for tool in map(shutil.which, ("nvcc", "cc")) if tool]
    for path in map(Path, searched):
        is_checkout = path == PACKAGE.parent and (path / "pyproject.toml").exists()
        holds_hidden = any(folder.is_relative_to(path.resolve()) for folder in hidden)
        if path.is_absolute() and not is_checkout and not holds_hidden:
            needed.append(path)
    present = [path for path in needed if os.access(path, os.R_OK)]
    spellings = {form for path in present for form in (Path(os.path.normpath(path)), path.resolve())}
    parts = {part for path in spellings for part in _without(path, hidden)}
    return sorted(path for path in parts if parts.isdisjoint(path.parents))


def _without(path: Path, hidden: Sequence[Path]) -> Iterator[Path]:
    """Paths that together cover `path`, less the hidden folders below it."""
    real = path.resolve()
    if not any(real in folder.parents for folder in hidden):
        yield path
        return
    for child in path.iterdir():
        if os.access(child, os.R_OK) and child.resolve() not in hidden and child.resolve() != real:
            yield from _without(child, hidden)
