"""Call a kernel on NumPy, PyTorch or CuPy arrays, and load an exported one. Needs only NumPy."""
