"""The stored kernels and tuning records. docs/tuning.md has the formats."""
