"""A CUDA kernel as a C library that needs only the driver."""
