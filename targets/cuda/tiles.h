// Tiles in shared memory, and a warp's products of them.
//
// A tile is made of lines, which run the way that its source lies in memory: along the terms of
// the sum if it is deep, and else along its places, which are the product's rows or its columns.
// Of each 16x16 totals, thread 4 g + t holds rows g and g + 8 of the columns 2 t and 2 t + 1, and
// then the same of the eight columns that follow.

//--- opkiln_strided
template <class T, int LineStride, int ElementStride> struct opkiln_strided {
  typedef T Bits;
  OPKILN_INLINE uint at(uint line, uint element) { return line * LineStride + element * ElementStride; }
};

//--- opkiln_swizzled
// The 16-byte chunks of each line are permuted, so that no access below meets a bank twice. The
// pattern repeats every 16 lines, and but for bytes that are not deep, every 8. Lines of more than
// 128 bytes are cut into panels. For halves and deep bytes, that is the layout which wgmma reads.
template <class T, int Lines, int Width, bool IsDeep> struct opkiln_swizzled {
  typedef T Bits, Value;
  typedef opkiln_swizzled Plane;
  static constexpr bool is_deep = IsDeep;
  static constexpr uint pieces = 1, size = Lines * Width, chunk = 16 / sizeof(T);
  static constexpr uint width = Width < 8 * chunk ? Width : 8 * chunk, panel = Lines * width;
  OPKILN_INLINE uint at(uint line, uint element) {
    constexpr bool is_mixed = sizeof(T) == 1 && !IsDeep;
    if (is_mixed) line = (line & ~14u) | (line >> 1 & 6) | (line << 2 & 8);
    uint row = line / (8 * chunk / width);
    if (is_mixed || sizeof(T) == 4) row ^= row << 2 & 4;
    return element / width * panel + line * width + (element % width ^ row % (width / chunk) * chunk);
  }
  OPKILN_INLINE const T *find(const T *tile, uint place, uint term) {
    return tile + (IsDeep ? at(place, term) : at(term, place));
  }
  // Reads `Count` neighbouring terms, or places, as a vector if they lie in a line.
  template <int Count, bool AlongTerms> OPKILN_INLINE void read(T *to, const T *tile, uint place, uint term) {
    if constexpr (AlongTerms == IsDeep) {
      opkiln_move<Count * sizeof(T)>(to, find(tile, place, term));
    } else {
#pragma unroll
      for (int i = 0; i < Count; ++i) to[i] = *find(tile, place + i * !AlongTerms, term + i * AlongTerms);
    }
  }
};

//--- opkiln_copy<
template <class Tile, int Count>
OPKILN_INLINE void opkiln_copy(typename Tile::Bits *tile, uint line, uint element, const void *from, bool is_real) {
  opkiln_copy_async<Count * sizeof *tile>(tile + Tile::at(line, element), from, is_real);
}

//--- opkiln_put<
template <class Tile, int Count>
OPKILN_INLINE void opkiln_put(typename Tile::Bits *tile, uint line, uint element, const typename Tile::Bits *from) {
  if (Count == 1) tile[Tile::at(line, element)] = *from;
  else opkiln_move<Count * sizeof *tile>(tile + Tile::at(line, element), from);
}

//--- opkiln_fragment
// Loads 16 places by 32 bytes of terms, in the order of a left operand: the first eight places, the
// others, and the same for the second half of the terms. Bytes that are not deep come as the even
// places and the odd ones.
template <class Tile>
OPKILN_INLINE void opkiln_fragment(uint *to, const typename Tile::Bits *tile, uint place, uint term) {
  constexpr int size = sizeof *tile;
  uint lane = threadIdx.x % 32;
  tile += (Tile::is_deep ? place : term) * Tile::width;
  if constexpr (Tile::is_deep) {
    opkiln_load_matrices<false>(to, Tile::find(tile, lane % 16, term + lane / 16 * Tile::chunk));
  } else if constexpr (size == 2) {
    opkiln_load_matrices<true>(to, Tile::find(tile, place + (lane & 8), lane % 8 + lane / 16 * 8));
  } else if constexpr (size == 1) {
    uint pairs[4], line = (lane & 17) | (lane >> 2 & 2) | (lane << 1 & 12);
    opkiln_load_matrices<true>(pairs, Tile::find(tile, place, line));
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = __byte_perm(pairs[i & 2], pairs[i | 1], i % 2 ? 0x7531 : 0x6420);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      to[i] = opkiln_bits<uint>(*Tile::find(tile, place + i % 2 * 8 + lane / 4, i / 2 * 4 + lane % 4));
  }
  if constexpr (size == 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = opkiln_to_tf32(opkiln_bits<float>(to[i]));
  }
}

//--- opkiln_multiply<
// Adds the terms up to `Depth` to a warp's Rows x Columns fragments of totals, on tensor cores.
template <class Mma, int Rows, int Columns, int Depth, class Left, class Right, int First = 0, class Total>
OPKILN_INLINE void opkiln_multiply(Total *totals, const typename Left::Bits *left, uint row,
                                   const typename Right::Bits *right, uint column) {
#pragma unroll
  for (int k = First; k < Depth; k += 2 * Left::chunk) {
    uint a[Rows][4], b[4];
#pragma unroll
    for (int i = 0; i < Rows; ++i) opkiln_fragment<Left>(a[i], left, row + 16 * i, k);
#pragma unroll
    for (int j = 0; j < Columns; ++j) {
      opkiln_fragment<Right>(b, right, column + 16 * j, k);
#pragma unroll
      for (int i = 0; i < 2 * Rows; ++i)
        Mma::add(totals + (i / 2 * Columns + j) * 8 + i % 2 * 4, a[i / 2], b[i % 2], b[i % 2 + 2]);
    }
  }
}

//--- opkiln_multiply_floats
// The same for one row of fragments, with no rounding of operands, and the terms in order.
template <class LeftKind, class RightKind, int Columns, int Depth, class Left, class Right>
OPKILN_INLINE void opkiln_multiply_floats(float *totals, const typename Left::Bits *left, uint row,
                                          const typename Right::Bits *right, uint column) {
  row += threadIdx.x % 32 / 4, column += threadIdx.x % 4 * 2;
#pragma unroll 2
  for (int k = 0; k < Depth; k += 4) {
    alignas(16) typename Left::Value a[2][4];
    alignas(16) typename Right::Value b[4];
    Left::template read<4, true>(a[0], left, row, k);
    Left::template read<4, true>(a[1], left, row + 8, k);
#pragma unroll
    for (int j = 0; j < 4 * Columns; ++j) {
      Right::template read<4, true>(b, right, column + j / 2 * 8 + j % 2, k);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float &total = totals[j / 2 * 4 + i / 4 * 2 + j % 2];
        total = fmaf(LeftKind::widen(a[i / 4][i % 4]), RightKind::widen(b[i % 4]), total);
      }
    }
  }
}

//--- opkiln_float32
struct opkiln_float32 {
  OPKILN_INLINE float widen(float x) { return x; }
};

//--- opkiln_float16
struct opkiln_float16 {
  OPKILN_INLINE float widen(ushort x) { return opkiln_from_half(x); }
};

//--- opkiln_bfloat16
struct opkiln_bfloat16 {
  OPKILN_INLINE float widen(ushort x) { return opkiln_bits<float>((uint)x << 16); }
};

//--- opkiln_weigh<
// The functions below add weights @ tile to one row of `Features` fragments of totals. The weights
// are `Columns` fragments of an earlier product, and stay in the registers where that left them.
template <class Mma, int Columns, int Features, class Tile>
OPKILN_INLINE void opkiln_weigh(float *totals, const ushort *weights, const ushort *tile) {
#pragma unroll
  for (int j = 0; j < Columns; ++j) {
    uint a[4], b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = weights[8 * j + 2 * i] | (uint)weights[8 * j + 2 * i + 1] << 16;
#pragma unroll
    for (int f = 0; f < Features; ++f) {
      opkiln_fragment<Tile>(b, tile, 16 * f, 16 * j);
      Mma::add(totals + 8 * f, a, b[0], b[2]);
      Mma::add(totals + 8 * f + 4, a, b[1], b[3]);
    }
  }
}

//--- opkiln_weigh_in_pieces
// Each weight is the sum of so many tf32 numbers: two keep 22 of its bits. A half type is a tf32.
// Terms 2 t and 2 t + 1 stand where the instruction expects t and t + 4, on both sides.
template <class Mma, int Pieces, class Kind, int Columns, int Features, class Tile>
OPKILN_INLINE void opkiln_weigh_in_pieces(float *totals, const float *weights, const typename Tile::Bits *tile) {
  uint lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < Columns; ++j) {
    uint a[2][2][4], b[4][2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float weight = weights[8 * j + (i & 4) + i % 2 * 2 + i / 2 % 2];
      uint high = a[i / 4][0][i % 4] = opkiln_to_tf32(weight);
      a[i / 4][1][i % 4] = opkiln_to_tf32(weight - opkiln_bits<float>(high & ~0x1fffu));
    }
#pragma unroll
    for (int f = 0; f < Features; ++f) {
      if constexpr (sizeof *tile == 2) {
        uint pairs[4];
        opkiln_fragment<Tile>(pairs, tile, 16 * f, 16 * j);
#pragma unroll
        for (int i = 0; i < 8; ++i) b[i / 2][i % 2] = opkiln_bits<uint>(Kind::widen(pairs[i / 2] >> i % 2 * 16));
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          alignas(8) float pair[2];
          Tile::template read<2, true>(pair, tile, 16 * f + i % 2 * 8 + lane / 4, 16 * j + i / 2 * 8 + lane % 4 * 2);
          b[i][0] = opkiln_to_tf32(pair[0]), b[i][1] = opkiln_to_tf32(pair[1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * Pieces; ++i)
        Mma::add(totals + 8 * f + i % 2 * 4, a[i / 2 % 2][i / 4], b[i % 4][0], b[i % 4][1]);
    }
  }
}

//--- opkiln_weigh_floats
// With no rounding. If `IsMasked`, a term counts only where `kept` says, whatever the tile holds.
template <bool IsMasked, class Kind, int Columns, int Features, class Tile>
OPKILN_INLINE void opkiln_weigh_floats(float *totals, const float *weights, const uchar *kept,
                                       const typename Tile::Bits *tile) {
#pragma unroll
  for (int j = 0; j < 4 * Columns; ++j) {
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {
      float a[2];
      bool counts[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        a[i] = __shfl_sync(0xffffffffu, weights[j / 2 * 4 + 2 * i + j % 2], owner, 4);
        counts[i] = !IsMasked || __shfl_sync(0xffffffffu, (int)kept[j / 2 * 4 + 2 * i + j % 2], owner, 4);
      }
#pragma unroll
      for (int f = 0; f < 2 * Features; ++f) {
        alignas(8) typename Tile::Value b[2];
        Tile::template read<2, false>(b, tile, 8 * f + threadIdx.x % 4 * 2, j / 2 * 8 + 2 * owner + j % 2);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (counts[i / 2]) totals[4 * f + i] = fmaf(a[i / 2], Kind::widen(b[i % 2]), totals[4 * f + i]);
      }
    }
  }
}
