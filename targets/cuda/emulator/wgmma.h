// One warp's part of wgmma, by the matrix descriptors and the layouts of the PTX manual.
#pragma once
#include <vector>

#include "matrices.h"

struct Described {
  uint64_t descriptor;
  bool is_turned;  // its lines run along the places, not the terms

  // Returns the address of the 16 bytes that lie so far along a line.
  uint32_t chunk_at(int line, int bytes) const {
    uint32_t start = (descriptor & 0x3fff) * 16, width = 256 >> (descriptor >> 62);
    uint32_t leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
    uint32_t address = start + bytes / width * leading + line / 8 * stride + line % 8 * width + bytes % width;
    return address ^ (address >> 7) % (width / 16) << 4;
  }
};

class Product {
 public:
  typedef const void *(*Read)(uint32_t address);
  int columns, depth, group;
  bool adds;

  // Returns whether it is an instruction that exists, of the types that are emulated.
  bool parse(const char *text, bool is_turned) {
    char d[8], a[8], b[8];
    if (sscanf(text, "wgmma.mma_async.sync.aligned.m64n%dk%d.%7[^.].%7[^.].%7s", &columns, &depth, d, a, b) != 5)
      return false;
    left_ = type_named(a), right_ = type_named(b);
    bool fits = columns > 0 && columns <= 256 && columns % 16 == 0 && depth == 8 * elements_in_register(left_);
    if (left_ == kS8 || left_ == kU8) return fits && (right_ == kS8 || right_ == kU8) && !is_turned && !strcmp(d, "s32");
    return fits && left_ < kTF32 && right_ == left_ && !strcmp(d, "f32");
  }

  // The warp is number `rank` of its warpgroup. Its threads may hold the left operand.
  void start(Operands *const *warp, int rank, Described left, Described right, Read read) {
    double a[16][32], b[256][32];
    if (warp[0]->a) left_fragments(warp, left_, a);
    else load(a, left, left_, 16 * rank, 16, read);
    load(b, right, right_, 0, columns, read);
    sums_.resize(16 * columns);
    for (int lane = 0; lane < 32; ++lane) {
      totals_[lane] = warp[lane]->totals;
      for (int i = 0; i < columns / 2; ++i) {
        const double *row = a[lane / 4 + i / 2 % 2 * 8], *column = b[i / 4 * 8 + lane % 4 * 2 + i % 2];
        double sum = 0;
        for (int k = 0; k < depth; ++k) sum += row[k] * column[k];
        sums_[lane * columns / 2 + i] = sum;
      }
    }
  }

  void finish(Read read) const {
    for (uint32_t address : chunks_) read(address);
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < columns / 2; ++i) {
        if (!adds) ((uint32_t *)totals_[lane])[i] = 0;
        add_to_total(totals_[lane], i, sums_[lane * columns / 2 + i], left_);
      }
  }

 private:
  Type left_, right_;
  void *totals_[32];
  std::vector<double> sums_;
  std::vector<uint32_t> chunks_;

  void load(double (*to)[32], Described tile, Type type, int first, int places, Read read) {
    int count = elements_in_register(type), size = 4 / count;
    for (int line = 0; line < (tile.is_turned ? depth : places); ++line)
      for (int along = 0; along < (tile.is_turned ? places : depth); along += 4 * count) {
        chunks_.push_back(tile.is_turned ? tile.chunk_at(line, (first + along) * size)
                                         : tile.chunk_at(first + line, along * size));
        const uint32_t *words = (const uint32_t *)read(chunks_.back());
        for (int i = 0; i < 4 * count; ++i)
          (tile.is_turned ? to[along + i][line] : to[line][along + i]) = element_of(words[i / count], i % count, type);
      }
  }
};
