"""Compile programs with LLVM and run them on this machine's cores."""
