"""Is killed the first time while it holds torch's build lock. The second time it must not wait for that."""

# form = "stale build lock"
# status = "timeout"
# reason = "importing the program"
# timeout = 2
# then = "ok"

import os
import time
from pathlib import Path

from torch.utils.file_baton import FileBaton

build = Path(os.environ["TORCH_EXTENSIONS_DIR"]) / "total"
first_time = not build.exists()
build.mkdir(parents=True, exist_ok=True)
baton = FileBaton(str(build / "lock"))
if not baton.try_acquire():
    baton.wait()
elif first_time:
    time.sleep(3600)
baton.release()


def custom_kernel(data):
    return data[0].sum()
