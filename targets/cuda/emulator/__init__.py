"""Run CUDA text on the CPU, with a fiber for each thread, and check every access."""
