"""Spins on the host, deaf to polite signals."""

# form = "endless kernel"
# status = "timeout"
# reason = "not done after 1 s, at size=1023"
# timeout = 1

import signal


def custom_kernel(data):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        pass
