"""What people use: `op`, `build`, the harness, the benchmark and the command line."""
