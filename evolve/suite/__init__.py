"""Many tasks under one budget. Each has an ordinary run, and the runs take turns on the workers."""
