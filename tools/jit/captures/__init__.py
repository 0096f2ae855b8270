"""Track the values that a declaration reads from outside, which its kernels have built in."""
