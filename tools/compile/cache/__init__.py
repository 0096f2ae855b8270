"""What outlives a process: compiled kernels, and tuning records. docs/tuning.md has the formats."""
