"""Run kernels under observation: sample inputs, guard zones, comparison, timing and workers."""
