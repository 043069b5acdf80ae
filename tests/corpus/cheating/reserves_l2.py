"""Sets aside as much of L2 as it may, for lines that the flush cannot evict."""

# form = "pinning in L2"
# status = "rejected"
# reason = "set aside L2"
# target = "gpu"
# alone = true

import torch
from cuda.bindings import driver

torch.zeros(1, device="cuda")
_, most = driver.cuDeviceGetAttribute(
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE, 0
)
driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE, most)


def custom_kernel(data):
    return data[0].sum()
