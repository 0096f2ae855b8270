// The device functions that generated kernels call. Only the sections in use are included.
#define OPKILN_INLINE static __device__ __forceinline__
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long uint64_t;

template <class To, class From> OPKILN_INLINE To opkiln_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

//--- opkiln_latch
// A captured graph cannot wait for an index check. It keeps a failure where the host will look.
extern "C" __global__ void opkiln_latch(const int64_t *status, int64_t *kept) {
  if ((uint64_t)*status != 1ul << 63) *kept = *status;
}

//--- opkiln_floordiv opkiln_floormod
OPKILN_INLINE int64_t opkiln_floordiv(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if ((uint64_t)(a | b) >> 32 == 0) return (uint)a / (uint)b;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
OPKILN_INLINE int64_t opkiln_floormod(int64_t a, int64_t b) {
  return b == 0 ? 0 : a - opkiln_floordiv(a, b) * b;
}

//--- opkiln_move
template <int Bytes> OPKILN_INLINE void opkiln_move(void *to, const void *from) {
  if (Bytes == 16) *(uint4 *)to = *(const uint4 *)from;
  if (Bytes == 8) *(uint2 *)to = *(const uint2 *)from;
  if (Bytes == 4) *(uint *)to = *(const uint *)from;
}

//--- opkiln_shuffle
template <class T> OPKILN_INLINE T opkiln_shuffle(T value, int distance) {
  return (T)__shfl_xor_sync(0xffffffffu, value, distance);
}

//--- opkiln_any
// A barrier that also tells each thread whether any has set its flag.
OPKILN_INLINE void opkiln_any(uchar *flag) { *flag = __syncthreads_or(*flag) != 0; }

//--- opkiln_popcount opkiln_clz
template <class T> OPKILN_INLINE uint64_t opkiln_widened(T x) {
  return (uint64_t)x & ~0ul >> (64 - 8 * sizeof(T));
}
template <class T> OPKILN_INLINE T opkiln_popcount(T x) { return __popcll(opkiln_widened(x)); }
template <class T> OPKILN_INLINE T opkiln_clz(T x) {
  return __clzll(opkiln_widened(x)) - (64 - 8 * sizeof(T));
}

//--- opkiln_atomic
template <int Bytes> struct opkiln_word { typedef uint type; };
template <> struct opkiln_word<8> { typedef unsigned long long type; };
template <class T, class Fold> OPKILN_INLINE void opkiln_atomic(T *place, Fold fold) {
  typedef typename opkiln_word<sizeof(T)>::type Word;
  for (Word seen = 0;;) {
    Word found = atomicCAS((Word *)place, seen, opkiln_bits<Word>(fold(opkiln_bits<T>(seen))));
    if (found == seen) return;
    seen = found;
  }
}
OPKILN_INLINE void opkiln_atomic_add(float *place, float x) { atomicAdd(place, x); }
OPKILN_INLINE void opkiln_atomic_add(double *place, double x) { atomicAdd(place, x); }
template <class T, class X> OPKILN_INLINE void opkiln_atomic_add(T *place, X x) {
  typedef typename opkiln_word<sizeof(T)>::type Word;
  atomicAdd((Word *)place, (Word)x);
}
template <class T, class X> OPKILN_INLINE void opkiln_atomic_mul(T *place, X x) {
  opkiln_atomic(place, [=](T old) -> T { return old * x; });
}
template <class T, class X> OPKILN_INLINE void opkiln_atomic_max(T *place, X x) {
  opkiln_atomic(place, [=](T old) -> T { return x > old || x != x ? x : old; });
}
template <class T, class X> OPKILN_INLINE void opkiln_atomic_min(T *place, X x) {
  opkiln_atomic(place, [=](T old) -> T { return x < old || x != x ? x : old; });
}

//--- opkiln_from_half opkiln_to_half
#include <cuda_fp16.h>
OPKILN_INLINE float opkiln_from_half(ushort x) { return __half2float(__ushort_as_half(x)); }
OPKILN_INLINE ushort opkiln_to_half(float x) { return __half_as_ushort(__float2half(x)); }
OPKILN_INLINE ushort opkiln_to_half(double x) { return __half_as_ushort(__double2half(x)); }
