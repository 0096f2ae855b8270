// As much of CUDA C++ as generated kernels use. It includes nothing, so that builds are quick.
#pragma once

extern "C" {
unsigned opkiln_thread() __attribute__((const));
unsigned opkiln_block() __attribute__((const));
unsigned opkiln_threads() __attribute__((const));
void opkiln_barrier(int line);
int opkiln_vote(int line, int value);
unsigned long opkiln_exchange(const void *site, unsigned long value, int lane);
void opkiln_touch(const void *code, const void *address, unsigned long size, bool is_write);
void opkiln_start_copy(void *to, const void *from, int size, bool is_real);
void opkiln_commit();
void opkiln_wait_for_copies(int pending);
void opkiln_ldmatrix(unsigned *to, const void *row, bool is_transposed);
void opkiln_mma(const char *opcode, void *totals, const unsigned *a, unsigned b0, unsigned b1);
unsigned opkiln_shared_address(const void *pointer);
void opkiln_wgmma(const char *opcode, void *totals, const unsigned *registers, unsigned long a,
                  unsigned long b, bool adds, bool turns_a, bool turns_b);
void opkiln_wgmma_commit();
void opkiln_wait_for_products(int pending);
#ifndef __CUDA_ARCH__  // naming one runs the code of a GPU that has no wgmma
#define OPKILN_HAS_WGMMA 1
void opkiln_publish();
#endif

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
#define __syncthreads_or(value) opkiln_vote(__LINE__, value)
#define __syncwarp()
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
    opkiln_touch(__builtin_return_address(0), &other, Bytes, false);
    opkiln_touch(__builtin_return_address(0), this, Bytes, true);
    memcpy(bytes, other.bytes, Bytes);
  }
};
typedef opkiln_vector<8> uint2, float2;
typedef opkiln_vector<16> uint4, float4;

static inline int __clzll(unsigned long x) { return x ? __builtin_clzll(x) : 64; }

static __forceinline__ unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long both = (unsigned long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (both >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class T> OPKILN_UNCHECKED static T opkiln_from_lane(T value, int lane) {
  unsigned long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = opkiln_exchange(__builtin_return_address(0), bits, lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}
#define __shfl_xor_sync(mask, value, distance) opkiln_from_lane(value, opkiln_thread() ^ (distance))
#define __shfl_sync(mask, value, lane, width) \
  opkiln_from_lane(value, opkiln_thread() / (width) * (width) + (lane) % (width))

// In place of instructions.h.
#define OPKILN_EMULATED
#define OPKILN_SHARED(offset, bytes) ({ __shared__ char array[bytes]; (void *)array; })
template <int Bytes> static __forceinline__ void opkiln_copy_async(void *to, const void *from, bool is_real) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  opkiln_start_copy(to, from, Bytes, is_real);
}
template <int Pending> static __forceinline__ void opkiln_wait() { opkiln_wait_for_copies(Pending); }
template <bool IsTransposed> static __forceinline__ void opkiln_load_matrices(unsigned *to, const void *row) {
  opkiln_ldmatrix(to, row, IsTransposed);
}
OPKILN_UNCHECKED static unsigned opkiln_to_tf32(float x) {
  return x != x ? 0x7fffe000 : (__builtin_bit_cast(unsigned, x) + 0x1000) & ~0x1fffu;
}
#define OPKILN_MMA(name, opcode, Total, held)                                                \
  struct name {                                                                              \
    static __forceinline__ void add(Total *c, const unsigned *a, unsigned b0, unsigned b1) { \
      opkiln_mma(opcode, c, a, b0, b1);                                                      \
    }                                                                                        \
  };
static __forceinline__ void opkiln_wgmma_fence() {}
template <int Pending> static __forceinline__ void opkiln_wgmma_wait() { opkiln_wait_for_products(Pending); }
template <class T> static __forceinline__ void opkiln_pin(T &) {}
static __forceinline__ void opkiln_emulate_wgmma(const char *opcode, void *c, unsigned long a, unsigned long b,
                                                 bool adds, bool turns_a, bool turns_b) {
  opkiln_wgmma(opcode, c, nullptr, a, b, adds, turns_a, turns_b);
}
static __forceinline__ void opkiln_emulate_wgmma(const char *opcode, void *c, const unsigned *a, unsigned long b,
                                                 bool adds, bool turns_a, bool turns_b) {
  opkiln_wgmma(opcode, c, a, 0, b, adds, turns_a, turns_b);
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
