"""One file that verifies and times the CUDA kernels on a machine with no TVM."""
