"""One loop nest for any store: its vector axis, its unrolling and its accumulators."""
