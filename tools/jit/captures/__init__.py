"""What a declaration reads from outside itself, which its kernels have built in."""
