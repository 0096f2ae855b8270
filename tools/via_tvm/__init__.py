"""Kernels with loops that the user wrote, as a `schedule=` or a `te.extern`, which TVM compiles."""
