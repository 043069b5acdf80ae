"""The parts of `mutations.py`."""
