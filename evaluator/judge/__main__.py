"""Starts the judge, with the garbage collector paused: it would take a third of the time to import torch."""

import gc

gc.disable()
from .server import main  # noqa: E402

gc.freeze()
gc.enable()
main()
