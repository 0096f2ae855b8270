// A float32 as the sum of three bfloat16 pieces, which tensor cores can multiply.
//
// The sum is exact down to 2^-133, the least bfloat16. The first piece is rounded towards zero, so
// that it cannot overflow, and the second to nearest, so that the products which are left out have
// no bias. An infinity has NaN for its other pieces.

//--- opkiln_split
// Cuts two numbers into pairs of pieces, the greatest first, which go `step` words apart.
OPKILN_INLINE void opkiln_split(uint *to, int step, float low, float high) {
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    uint pair = to[i * step] = i ? opkiln_to_bfloat16_pair<true>(low, high) : opkiln_to_bfloat16_pair<false>(low, high);
    low -= opkiln_bits<float>(pair << 16), high -= opkiln_bits<float>(pair & 0xffff0000u);
  }
}

//--- opkiln_pieces<
// A tile of floats, held as a `Tile` for each piece.
template <class Tile> struct opkiln_pieces {
  typedef ushort Bits;
  typedef float Value;
  typedef Tile Plane;
  static constexpr uint pieces = 3;
  template <int Count, bool AlongTerms> OPKILN_INLINE void read(float *to, const ushort *tile, uint place, uint term) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const ushort *first = Tile::find(tile, place + i * !AlongTerms, term + i * AlongTerms);
      float high = opkiln_bfloat16::widen(*first);
      float rest = opkiln_bfloat16::widen(first[Tile::size]) + opkiln_bfloat16::widen(first[2 * Tile::size]);
      to[i] = rest == rest ? high + rest : high;
    }
  }
};

//--- opkiln_put_pieces<
template <class Tile, int Count>
OPKILN_INLINE void opkiln_put_pieces(ushort *tile, uint line, uint element, const float *from) {
  typedef typename Tile::Plane Plane;
  alignas(16) uint pairs[3][Count / 2];
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) opkiln_split(&pairs[0][i], Count / 2, from[2 * i], from[2 * i + 1]);
#pragma unroll
  for (int i = 0; i < 3; ++i) opkiln_move<2 * Count>(tile + i * Plane::size + Plane::at(line, element), pairs[i]);
}
