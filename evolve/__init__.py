"""evolve: an evolutionary optimizer for GPU kernels."""
