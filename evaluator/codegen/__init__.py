"""Writes Triton programs with knobs from PyTorch code, with no model and no GPU.

`tracing` records the code as a `graph`, by the rules in `lowerings`. `fusion` groups the graph into kernels,
`tilings` lists the structures that suit each, `kernels` prints one as Triton, and `program` makes the file.
"""
