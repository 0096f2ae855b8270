// mma.sync and ldmatrix for a whole warp, by the fragment layouts of the PTX manual. There, a
// thread's group is its lane / 4, and its place in the group is its lane % 4.
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <string.h>

// What each thread gives an instruction.
struct Operands { void *totals; const uint32_t *a; uint32_t b[2]; };
struct Rows { uint32_t *to; const uint16_t *row; };

enum Type { kF16, kBF16, kTF32, kS8, kU8, kUnknown };

inline Type type_named(const char *name) {
  const char *names[] = {"f16", "bf16", "tf32", "s8", "u8"};
  int type = 0;
  while (type < kUnknown && strcmp(names[type], name)) ++type;
  return Type(type);
}

inline int elements_in_register(Type type) { return type == kTF32 ? 1 : type < kTF32 ? 2 : 4; }

inline double element_of(uint32_t word, int i, Type type) {
  switch (type) {
    case kF16: return __builtin_bit_cast(_Float16, uint16_t(word >> 16 * i));
    case kBF16: return __builtin_bit_cast(float, word >> 16 * i << 16);
    case kTF32: return __builtin_bit_cast(float, word & ~0x1fffu);
    case kS8: return int8_t(word >> 8 * i);
    default: return uint8_t(word >> 8 * i);
  }
}

inline void left_fragments(Operands *const *warp, Type type, double (*a)[32]) {
  int count = elements_in_register(type);
  for (int lane = 0; lane < 32; ++lane)
    for (int r = 0; r < 4; ++r)
      for (int i = 0; i < count; ++i)
        a[lane / 4 + r % 2 * 8][(lane % 4 + r / 2 * 4) * count + i] = element_of(warp[lane]->a[r], i, type);
}

inline void add_to_total(void *totals, int i, double sum, Type factors) {
  if (factors >= kS8) ((uint32_t *)totals)[i] += int32_t(sum);
  else ((float *)totals)[i] += sum;
}

struct Mma {
  const char *opcode = nullptr;
  Type left, right;
  int depth;

  // Returns whether it is an instruction that exists, of the shapes that are emulated.
  bool parse(const char *text) {
    char d[8], a[8], b[8], c[8];
    opcode = text;
    if (sscanf(text, "mma.sync.aligned.m16n8k%d.row.col.%7[^.].%7[^.].%7[^.].%7s", &depth, d, a, b, c) != 5)
      return false;
    left = type_named(a), right = type_named(b);
    bool is_integer = left >= kS8;
    return left != kUnknown && right != kUnknown && (is_integer ? right >= kS8 : right == left) &&
           depth == 8 * elements_in_register(left) && !strcmp(c, d) && !strcmp(d, is_integer ? "s32" : "f32");
  }

  void run(Operands *const *warp) const {
    double a[16][32], b[8][32];
    int count = elements_in_register(left);
    left_fragments(warp, left, a);
    for (int lane = 0; lane < 32; ++lane)
      for (int r = 0; r < 2; ++r)
        for (int i = 0; i < count; ++i)
          b[lane / 4][(lane % 4 + r * 4) * count + i] = element_of(warp[lane]->b[r], i, right);
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i) {
        const double *row = a[lane / 4 + i / 2 * 8], *column = b[lane % 4 * 2 + i % 2];
        double sum = 0;
        for (int k = 0; k < depth; ++k) sum += row[k] * column[k];
        add_to_total(warp[lane]->totals, i, sum, left);
      }
  }
};

// Threads 8 m to 8 m + 7 point at the rows of matrix m, and each thread gets two of its elements.
inline void load_matrices(Rows *const *warp, bool is_transposed) {
  for (int lane = 0; lane < 32; ++lane)
    for (int m = 0; m < 4; ++m) {
      uint32_t word = 0;
      for (int i = 0; i < 2; ++i) {
        int row = lane / 4, column = lane % 4 * 2 + i;
        word |= uint32_t(is_transposed ? warp[8 * m + column]->row[row] : warp[8 * m + row]->row[column]) << 16 * i;
      }
      warp[lane]->to[m] = word;
    }
}
