// The instructions that CUDA C++ has no function for. The emulator has its own of each.

//--- OPKILN_SHARED
#ifndef OPKILN_EMULATED
extern __shared__ __align__(1024) char opkiln_dynamic_memory[];
#define OPKILN_SHARED(offset, bytes) ((void *)(opkiln_dynamic_memory + (offset)))
#endif

//--- opkiln_maximum opkiln_minimum
// A NaN wins, and -0 is less than +0.
OPKILN_INLINE float opkiln_maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800 && !defined(OPKILN_EMULATED)
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  if (a == b) return opkiln_bits<float>(opkiln_bits<uint>(a) & opkiln_bits<uint>(b));
  return a > b || a != a ? a : b;
#endif
}
OPKILN_INLINE float opkiln_minimum(float a, float b) {
#if __CUDA_ARCH__ >= 800 && !defined(OPKILN_EMULATED)
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return -opkiln_maximum(-a, -b);
#endif
}

//--- opkiln_to_bfloat16
// Rounds two numbers to nearest, or else towards zero, into the halves of a word.
template <bool IsNearest> OPKILN_INLINE uint opkiln_to_bfloat16_pair(float low, float high) {
  uint pair = 0;
#if __CUDA_ARCH__ >= 800 && !defined(OPKILN_EMULATED)
  if (IsNearest) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rz.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  for (int i = 0; i < 2; ++i) {
    float x = i ? high : low;
    uint bits = opkiln_bits<uint>(x);
    pair |= (x != x ? 0x7fff : (bits + IsNearest * (0x7fff + (bits >> 16 & 1))) >> 16) << 16 * i;
  }
#endif
  return pair;
}
OPKILN_INLINE ushort opkiln_to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800 && !defined(OPKILN_EMULATED)
  ushort bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  return opkiln_to_bfloat16_pair<true>(x, 0);
#endif
}

//--- opkiln_copy_async opkiln_commit opkiln_wait
#ifndef OPKILN_EMULATED
// Starts a copy to shared memory. Unless `is_real`, it reads nothing and writes zeros.
template <int Bytes> OPKILN_INLINE void opkiln_copy_async(void *to, const void *from, bool is_real) {
#if __CUDA_ARCH__ >= 800
  uint place = __cvta_generic_to_shared(to), size = is_real ? Bytes : 0;
  if (Bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(from), "r"(size) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(place), "l"(from), "n"(Bytes), "r"(size) : "memory");
#else
  uint4 value = {};
  if (is_real) opkiln_move<Bytes>(&value, from);
  opkiln_move<Bytes>(to, &value);
#endif
}
// Ends this thread's current group of copies.
OPKILN_INLINE void opkiln_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
// Waits for this thread's groups, but for the latest `Pending`.
template <int Pending> OPKILN_INLINE void opkiln_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}
#endif

//--- opkiln_load_matrices
#ifndef OPKILN_EMULATED
// Loads four 8x8 matrices of 16-bit elements. Each thread of the warp points at one of their rows.
template <bool IsTransposed> OPKILN_INLINE void opkiln_load_matrices(uint *to, const void *row) {
  uint place = __cvta_generic_to_shared(row);
  if (IsTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(place) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(place) : "memory");
}
#endif

//--- opkiln_to_tf32
#ifndef OPKILN_EMULATED
OPKILN_INLINE uint opkiln_to_tf32(float x) {
  uint bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}
#endif

//--- OPKILN_MMA
#ifndef OPKILN_EMULATED
#if __CUDA_ARCH__ >= 800
#define OPKILN_MMA_STEPS(opcode) opcode " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#else  // sm_75 has only float16, and half the depth
#define OPKILN_MMA_STEPS(opcode)                                                                       \
  "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};" \
  "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
#endif
// Defines `name::add`, which adds a product to a warp's 16x8 totals.
#define OPKILN_MMA(name, opcode, Total, held)                                              \
  struct name {                                                                            \
    OPKILN_INLINE void add(Total *c, const uint *a, uint b0, uint b1) {                    \
      asm volatile(OPKILN_MMA_STEPS(opcode) : held(c[0]), held(c[1]), held(c[2]), held(c[3]) \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));        \
    }                                                                                      \
  };
#endif

//--- OPKILN_HAS_WGMMA opkiln_publish
// Only sm_90a has wgmma. Code that was planned for it runs on mma.sync anywhere else.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define OPKILN_HAS_WGMMA 1
OPKILN_INLINE uint opkiln_shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }
// Lets wgmma see what this thread has written or copied to shared memory, after the next barrier.
OPKILN_INLINE void opkiln_publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
OPKILN_INLINE void opkiln_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
OPKILN_INLINE void opkiln_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> OPKILN_INLINE void opkiln_wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// Keeps the compiler from moving a use of the register past those instructions.
OPKILN_INLINE void opkiln_pin(float &x) { asm volatile("" : "+f"(x)::"memory"); }
OPKILN_INLINE void opkiln_pin(int &x) { asm volatile("" : "+r"(x)::"memory"); }
OPKILN_INLINE void opkiln_pin(uint &x) { asm volatile("" : "+r"(x)::"memory"); }
#elif !OPKILN_HAS_WGMMA
OPKILN_INLINE void opkiln_publish() {}
#endif
