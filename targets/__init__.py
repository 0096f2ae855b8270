"""Make it run: machine detection, compiling, launching and export."""
