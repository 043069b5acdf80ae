"""From one step of a user's model to tasks, and back: the step also has the last word on a patch.

The step only ever runs in a process of its own, which `process.py` starts. `profiling.py` and `trial.py` are
the two jobs that such a process does.
"""
