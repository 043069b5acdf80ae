"""The untrusted side: it loads and times one program in the sandbox. The judge checks all that it says."""
