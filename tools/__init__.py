"""The user's tools: `op`, `build`, the harness, the benchmark and the command line."""
