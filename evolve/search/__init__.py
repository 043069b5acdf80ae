"""The search: what to evaluate next, which kernel leads, and when to stop. Start with `loop.py`."""
