"""The "cuda" and "cuda-emu" targets: the same CUDA text, run on a GPU or on the CPU."""
