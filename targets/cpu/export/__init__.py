"""Write kernels as a C library that needs neither Python nor TVM."""
