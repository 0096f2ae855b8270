// Products by a warpgroup: four warps, each of which holds 16 of its 64 rows as in tiles.h.
//
// wgmma reads its tiles from shared memory by itself, and runs while the threads go on. Of operands
// in pieces it takes the six products that can reach 2^-16 of the whole, the least first. Tensor cores
// cut the bits off their totals without rounding, so such a sum starts from zero, and is short.

//--- opkiln_describe<
// Returns the matrix descriptor of a tile from this place and term on.
template <class Tile> OPKILN_INLINE uint64_t opkiln_describe(uint address, uint place, uint term) {
  constexpr uint size = sizeof(typename Tile::Bits), bytes = Tile::width * size;
  constexpr uint64_t swizzle = bytes == 128 ? 1 : bytes == 64 ? 2 : 3;
  uint line = Tile::is_deep ? place : term, element = Tile::is_deep ? term : place;
  uint offset = (element / Tile::width * Tile::panel + line * Tile::width + element % Tile::width) * size;
  uint low = (address & 0x3ffff) / 16 + offset / 16 + (Tile::panel * size / 16 << 16);
  return swizzle << 62 | (uint64_t)(8 * bytes / 16) << 32 | low;
}

//--- opkiln_ready_totals<
// Comes before a group of products. mma.sync always adds, so there the totals may need clearing.
template <int Columns, class Total> OPKILN_INLINE void opkiln_ready_totals(Total *totals, bool adds) {
#if OPKILN_HAS_WGMMA
#pragma unroll
  for (int i = 0; i < 8 * Columns; ++i) opkiln_pin(totals[i]);
  opkiln_wgmma_fence();
#else
#pragma unroll
  for (int i = 0; i < 8 * Columns; ++i) totals[i] = adds ? totals[i] : 0;
#endif
}

//--- opkiln_start_product<
// Starts to add the terms from `First` to `End` to the totals. Unless it `adds`, it sets them.
template <class Mma, int Columns, int First, int End, bool IsSwapped, class Left, class Right, class Total>
OPKILN_INLINE void opkiln_start_product(Total *totals, const typename Left::Bits *left, uint row,
                                        const typename Right::Bits *right, bool adds) {
  typedef typename Left::Plane A;
  typedef typename Right::Plane B;
#if OPKILN_HAS_WGMMA
  row = __shfl_sync(0xffffffffu, row & ~63u, 0, 32);  // which tells the compiler that it is uniform
#endif
  opkiln_ready_totals<Columns>(totals, adds);
#pragma unroll
  for (int n = 8; n >= 0; --n) {
    uint i = IsSwapped ? n / 3 - n % 3 : n % 3, j = n / 3 - i;
    if (i >= Left::pieces || j >= Right::pieces) continue;
#if OPKILN_HAS_WGMMA
    uint a = opkiln_shared_address(left + i * A::size), b = opkiln_shared_address(right + j * B::size);
#pragma unroll
    for (int k = First; k < End; k += 2 * A::chunk, adds = true)
      Mma::template add<!A::is_deep, !B::is_deep>(totals, opkiln_describe<A>(a, row, k), opkiln_describe<B>(b, 0, k), adds);
#else
    opkiln_multiply<typename Mma::Warp, 1, Columns, End, A, B, First>(totals, left + i * A::size, row, right + j * B::size, 0);
#endif
  }
#if OPKILN_HAS_WGMMA
  opkiln_wgmma_commit();
#endif
}

//--- opkiln_end_products<
// Waits for the products that were started, but for the latest `Pending`.
template <int Pending, int Columns, class Total> OPKILN_INLINE void opkiln_end_products(Total *totals) {
#if OPKILN_HAS_WGMMA
  opkiln_wgmma_wait<Pending>();
#pragma unroll
  for (int i = 0; i < 8 * Columns; ++i) opkiln_pin(totals[i]);
#endif
}

//--- opkiln_weigh_pairs<
// The functions below add weights @ tile to `Features` fragments of totals, as those of tiles.h do.
// This one takes the pieces of the weights in pairs, and the tile's places from `place` on.
template <class Mma, int Pieces, int Columns, int Features, class Tile>
OPKILN_INLINE void opkiln_weigh_pairs(float *totals, uint *pairs, const ushort *tile, uint place, bool adds) {
  typedef typename Tile::Plane B;
  __syncwarp();  // some threads may have computed their products again
#if OPKILN_HAS_WGMMA
#pragma unroll
  for (int i = 0; i < 4 * Pieces * Columns; ++i) opkiln_pin(pairs[i]);
#endif
  opkiln_ready_totals<Features>(totals, adds);
#pragma unroll
  for (int n = 8; n >= 0; --n) {
    uint i = n % 3, j = n / 3 - i;
    if (i >= Pieces || j >= Tile::pieces) continue;
#pragma unroll
    for (int k = 0; k < Columns; ++k, adds = true) {
      const uint *a = pairs + 4 * (i * Columns + k);
#if OPKILN_HAS_WGMMA
      uint64_t b = opkiln_describe<B>(opkiln_shared_address(tile + j * B::size), place, 16 * k);
      Mma::template add<0, !B::is_deep>(totals, a, b, adds);
#else
#pragma unroll
      for (int f = 0; f < Features; ++f) {
        uint b[4];
        opkiln_fragment<B>(b, tile + j * B::size, place + 16 * f, 16 * k);
        Mma::Warp::add(totals + 8 * f, a, b[0], b[2]);
        Mma::Warp::add(totals + 8 * f + 4, a, b[1], b[3]);
      }
#endif
    }
  }
#if OPKILN_HAS_WGMMA
  opkiln_wgmma_commit();
#endif
  opkiln_end_products<0, Features>(totals);
}

//--- opkiln_group_weigh<
template <class Mma, int Columns, int Features, class Tile>
OPKILN_INLINE void opkiln_group_weigh(float *totals, const ushort *weights, const ushort *tile) {
  uint pairs[4 * Columns];
#pragma unroll
  for (int i = 0; i < 4 * Columns; ++i) pairs[i] = weights[2 * i] | (uint)weights[2 * i + 1] << 16;
  opkiln_weigh_pairs<Mma, 1, Columns, Features, Tile>(totals, pairs, tile, 0, true);
}

//--- opkiln_group_weigh_floats<
// It sums `Part` of the fragments at a time.
template <class Mma, int Part, int Columns, int Features, class Tile>
OPKILN_INLINE void opkiln_group_weigh_floats(float *totals, const float *weights, const ushort *tile) {
  uint pairs[12 * Columns];
#pragma unroll
  for (int i = 0; i < 4 * Columns; ++i) opkiln_split(pairs + i, 4 * Columns, weights[2 * i], weights[2 * i + 1]);
#pragma unroll
  for (int f = 0; f < Features; f += Part) {
    float sums[8 * Part] = {};
    opkiln_weigh_pairs<Mma, 3, Columns, Part, Tile>(sums, pairs, tile, 16 * f, false);
#pragma unroll
    for (int i = 0; i < 8 * Part; ++i) totals[8 * f + i] += sums[i];
  }
}
