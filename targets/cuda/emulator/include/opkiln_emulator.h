// As much of CUDA C++ as generated kernels use. It includes nothing, so that builds are quick.
#pragma once

extern "C" {
unsigned opkiln_thread() __attribute__((const));
unsigned opkiln_block() __attribute__((const));
unsigned opkiln_threads() __attribute__((const));
void opkiln_barrier(int line);
void opkiln_meet_warp();
unsigned long opkiln_exchange(unsigned long value, int distance);
void opkiln_touch(const void *address, unsigned long size, unsigned long alignment, bool is_write);

#define OPKILN_1(name) double name(double); float name##f(float);
#define OPKILN_2(name) double name(double, double); float name##f(float, float);
OPKILN_1(exp) OPKILN_1(exp2) OPKILN_1(exp10) OPKILN_1(log) OPKILN_1(log2) OPKILN_1(log10)
OPKILN_1(log1p) OPKILN_1(sqrt) OPKILN_1(sin) OPKILN_1(cos) OPKILN_1(tan) OPKILN_1(asin)
OPKILN_1(acos) OPKILN_1(atan) OPKILN_1(sinh) OPKILN_1(cosh) OPKILN_1(tanh) OPKILN_1(asinh)
OPKILN_1(acosh) OPKILN_1(atanh) OPKILN_1(erf) OPKILN_1(fabs) OPKILN_1(floor) OPKILN_1(ceil)
OPKILN_1(trunc) OPKILN_1(nearbyint) OPKILN_2(pow) OPKILN_2(atan2) OPKILN_2(hypot) OPKILN_2(fmod)
OPKILN_2(copysign) OPKILN_2(nextafter)
double fma(double, double, double);
float fmaf(float, float, float);
}

// For code that works on a thread's own values, or that calls opkiln_touch itself.
#define OPKILN_UNCHECKED __attribute__((no_sanitize("thread"), noinline))

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
// Far apart, so that running off one array does not land in the next.
#define __shared__ static __attribute__((aligned(65536)))
#define alignas(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() opkiln_barrier(__LINE__)
#define memcpy __builtin_memcpy
#define __popcll __builtin_popcountll

struct opkiln_position { unsigned x; };
#define threadIdx (opkiln_position{opkiln_thread()})
#define blockIdx (opkiln_position{opkiln_block()})
#define blockDim (opkiln_position{opkiln_threads()})

// A vector is checked as one access, however the host's compiler would move it.
template <int Bytes> struct opkiln_vector {
  char bytes[Bytes];
  OPKILN_UNCHECKED void operator=(const opkiln_vector &other) {
    opkiln_touch(&other, Bytes, Bytes, false);
    opkiln_touch(this, Bytes, Bytes, true);
    memcpy(bytes, other.bytes, Bytes);
  }
};
typedef opkiln_vector<8> uint2, float2;
typedef opkiln_vector<16> uint4, float4;

static inline int __clzll(unsigned long x) { return x ? __builtin_clzll(x) : 64; }

template <class T> OPKILN_UNCHECKED static T __shfl_xor_sync(unsigned, T value, int distance) {
  unsigned long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = opkiln_exchange(bits, distance);
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Fibers change places only where they wait, so these are atomic as they stand.
template <class T> static T atomicAdd(T *place, T value) {
  T old = *place;
  *place = old + value;
  return old;
}
template <class T> static T atomicCAS(T *place, T expected, T value) {
  T old = *place;
  if (old == expected) *place = value;
  return old;
}

// Calls a kernel on a table of pointers to its arguments, as cuLaunchKernel does.
struct opkiln_call {
  template <class... A> OPKILN_UNCHECKED opkiln_call(void (*kernel)(A...), A... values) { kernel(values...); }
};
template <class... A> OPKILN_UNCHECKED static void opkiln_enter(void (*kernel)(A...), void **table) {
  opkiln_call{kernel, *(A *)*table++...};
}
#define OPKILN_ENTRY(name) \
  extern "C" void opkiln_enter_##name(void **table) { opkiln_enter(name, table); }
