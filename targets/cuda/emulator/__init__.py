"""Runs CUDA text on the CPU, a fiber for each thread, and checks every access."""
