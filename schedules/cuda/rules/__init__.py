"""The CUDA rules, which turn stages into kernels."""
