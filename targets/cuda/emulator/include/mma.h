// 16x16x16 wmma. A thread holds half a row of the totals, and what it needs to compute those.
#pragma once
#include <cuda_fp16.h>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major { static constexpr bool by_rows = true; };
struct col_major { static constexpr bool by_rows = false; };
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment;
template <class Layout> struct fragment<matrix_a, 16, 16, 16, __half, Layout> { float row[16]; };
template <class Layout> struct fragment<matrix_b, 16, 16, 16, __half, Layout> { float columns[16][8]; };
template <> struct fragment<accumulator, 16, 16, 16, float> { float x[8]; };
typedef fragment<accumulator, 16, 16, 16, float> totals;

static inline int own_row() { return opkiln_thread() % 32 / 2; }
static inline int own_column() { return opkiln_thread() % 2 * 8; }

// Each thread answers for a 32nd of the matrix, and for the rules on its start and its pitch.
template <class T> OPKILN_UNCHECKED static void check(const T *matrix, int pitch, bool is_write) {
  opkiln_meet_warp();
  opkiln_touch(matrix, 0, 32, is_write);
  opkiln_touch(matrix + own_row() * pitch + own_column(), 8 * sizeof(T), 16, is_write);
  opkiln_meet_warp();
}

template <class Layout>
OPKILN_UNCHECKED static void load_matrix_sync(fragment<matrix_a, 16, 16, 16, __half, Layout> &a,
                                              const __half *matrix, int pitch) {
  check(matrix, pitch, false);
  int i = own_row();
  for (int k = 0; k < 16; ++k) a.row[k] = matrix[Layout::by_rows ? i * pitch + k : k * pitch + i];
}

template <class Layout>
OPKILN_UNCHECKED static void load_matrix_sync(fragment<matrix_b, 16, 16, 16, __half, Layout> &b,
                                              const __half *matrix, int pitch) {
  check(matrix, pitch, false);
  for (int k = 0, first = own_column(); k < 16; ++k)
    for (int j = first; j < first + 8; ++j)
      b.columns[k][j - first] = matrix[Layout::by_rows ? k * pitch + j : j * pitch + k];
}

template <class A, class B>
OPKILN_UNCHECKED static void mma_sync(totals &out, const A &a, const B &b, const totals &in) {
  for (int j = 0; j < 8; ++j) {
    float total = in.x[j];
    for (int k = 0; k < 16; ++k) total += a.row[k] * b.columns[k][j];
    out.x[j] = total;
  }
}

OPKILN_UNCHECKED static void store_matrix_sync(float *matrix, const totals &c, int pitch, layout_t) {
  check(matrix, pitch, true);
  for (int j = 0; j < 8; ++j) matrix[own_row() * pitch + own_column() + j] = c.x[j];
}

}  // namespace nvcuda::wmma
