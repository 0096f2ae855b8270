// CUDA's half type, on the host's.
#pragma once

typedef _Float16 __half;

static __forceinline__ float __half2float(__half x) { return x; }
static __forceinline__ __half __float2half(float x) { return (__half)x; }
static __forceinline__ __half __double2half(double x) { return (__half)x; }
static __forceinline__ __half __ushort_as_half(unsigned short x) { return __builtin_bit_cast(__half, x); }
static __forceinline__ unsigned short __half_as_ushort(__half x) { return __builtin_bit_cast(unsigned short, x); }
