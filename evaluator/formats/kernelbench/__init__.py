"""A KernelBench problem: one file with a model and its inputs."""
