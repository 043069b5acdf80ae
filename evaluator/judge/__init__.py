"""The trusted side: it owns the inputs, the answers and the verdict, and runs no candidate's code."""
