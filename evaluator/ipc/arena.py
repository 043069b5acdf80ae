"""Memory that the judge shares with one worker. It is passed as a file descriptor, which crosses namespaces.

An arena is an allocation of its own, so that sharing it shares nothing else: no answer, and no other input.
"""

import contextlib
import fcntl
import mmap
import os
from types import SimpleNamespace

import torch

from . import cuda

PAGE = 2 << 20


def private(device: torch.device, size: int) -> torch.Tensor:
    """Bytes for one process. On a CPU, huge pages save most of the time of faulting them in."""
    if device.type == "cuda":
        return torch.empty(size, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


class Arena:
    def __init__(self, device: torch.device, size: int, fd: int | None = None) -> None:
        """Make an arena, or with `fd` open the one that another process made."""
        self.size = -(-size // PAGE) * PAGE
        self._address = None
        if device.type == "cuda":
            self._map_on_gpu(fd)
            return
        self.fd = os.memfd_create("arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING) if fd is None else fd
        if fd is None:
            os.ftruncate(self.fd, self.size)
            # A worker that shrank it would kill the judge with a bus error.
            fcntl.fcntl(
                self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            )
        pages = mmap.mmap(self.fd, self.size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.bytes = torch.frombuffer(pages, dtype=torch.uint8)

    def _map_on_gpu(self, fd: int | None) -> None:
        api = cuda.api()
        torch.cuda.synchronize()  # Binds torch's context to this thread.
        as_fd = api.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        properties, access = api.CUmemAllocationProp(), api.CUmemAccessDesc()
        properties.type = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = as_fd
        access.flags = api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type, location.id = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, 0
        if fd is None:
            handle = cuda.call("cuMemCreate", self.size, properties, 0)
            self.fd = int(cuda.call("cuMemExportToShareableHandle", handle, as_fd, 0))
        else:
            handle, self.fd = cuda.call("cuMemImportFromShareableHandle", fd, as_fd), fd
        address = self._address = cuda.call("cuMemAddressReserve", self.size, 0, 0, 0)
        cuda.call("cuMemMap", address, self.size, 0, handle, 0)
        cuda.call("cuMemRelease", handle)  # The mapping keeps the memory.
        cuda.call("cuMemSetAccess", address, self.size, [access], 1)
        layout = {"shape": (self.size,), "typestr": "|u1", "data": (int(address), False), "version": 2}
        self.bytes = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device="cuda")

    def close(self) -> None:
        del self.bytes
        os.close(self.fd)
        if self._address is not None:
            torch.cuda.synchronize()
            cuda.call("cuMemUnmap", self._address, self.size)
            cuda.call("cuMemAddressFree", self._address, self.size)
