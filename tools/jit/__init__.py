"""The machinery under `op`: split a call, choose a kernel for its shapes, and serve autograd."""
