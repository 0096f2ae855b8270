"""From kernels to low-level TVM functions, which TVM prints as CUDA with no lowering."""
