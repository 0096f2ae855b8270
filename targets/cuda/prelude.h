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

//--- opkiln_mma
#include <mma.h>
namespace wmma = nvcuda::wmma;
typedef wmma::fragment<wmma::accumulator, 16, 16, 16, float> opkiln_totals;
template <bool ByRows> struct opkiln_layout { typedef wmma::row_major type; };
template <> struct opkiln_layout<false> { typedef wmma::col_major type; };

// Adds 16 terms to a warp's fragments of totals. The lines of a deep tile run along the terms.
template <int Rows, int Columns, bool IsLeftDeep, bool IsRightDeep>
OPKILN_INLINE void opkiln_mma(float *totals, const ushort *left, int left_pitch,
                              const ushort *right, int right_pitch) {
  wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, typename opkiln_layout<IsLeftDeep>::type> a[Rows];
  wmma::fragment<wmma::matrix_b, 16, 16, 16, __half, typename opkiln_layout<!IsRightDeep>::type> b;
#pragma unroll
  for (int i = 0; i < Rows; ++i)
    wmma::load_matrix_sync(a[i], (const __half *)left + 16 * i * (IsLeftDeep ? left_pitch : 1), left_pitch);
#pragma unroll
  for (int j = 0; j < Columns; ++j) {
    wmma::load_matrix_sync(b, (const __half *)right + 16 * j * (IsRightDeep ? right_pitch : 1), right_pitch);
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      opkiln_totals c;
#pragma unroll
      for (int e = 0; e < 8; ++e) c.x[e] = totals[(i * Columns + j) * 8 + e];
      wmma::mma_sync(c, a[i], b, c);
#pragma unroll
      for (int e = 0; e < 8; ++e) totals[(i * Columns + j) * 8 + e] = c.x[e];
    }
  }
}

template <int Rows, int Columns>
OPKILN_INLINE void opkiln_store_totals(float *to, int pitch, const float *totals) {
#pragma unroll
  for (int f = 0; f < Rows * Columns; ++f) {
    opkiln_totals c;
#pragma unroll
    for (int e = 0; e < 8; ++e) c.x[e] = totals[f * 8 + e];
    wmma::store_matrix_sync(to + 16 * (f / Columns * pitch + f % Columns), c, pitch, wmma::mem_row_major);
  }
}
