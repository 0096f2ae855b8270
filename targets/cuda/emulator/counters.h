// Counts what a GPU's memory would be asked for. The accesses that the threads of a warp make at
// one place in the code, each for the same time since they last met, are one request.
#pragma once
#include <stdint.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

// In the order of `Counts` in counts.py.
enum Counter {
  kGlobalLoads, kGlobalStores, kAsyncCopies, kSharedLoads, kSharedStores, kMatrixLoads, kMmas,
  kShuffles, kBarriers, kBytesUsed, kSectors, kBlockBytesUsed, kBlockSectors, kBankConflicts,
  kTensorMultiplyAdds, kScalarMultiplyAdds, kCounters
};

class Counters {
 public:
  uint64_t *totals = nullptr;  // null while nothing is counted

  void add(Counter which, uint64_t amount = 1) {
    if (totals) totals[which] += amount;
  }

  // `kind` counts the request, unless it is kCounters.
  void access(const void *code, Counter kind, bool is_shared, int lane, uint64_t address, unsigned size) {
    Site &site = sites_[uint64_t(code) * 4 + is_shared * 2 + (kind == kGlobalStores || kind == kSharedStores)];
    site.kind = kind, site.is_shared = is_shared, site.size = size;
    if (!site.is_listed) site.is_listed = true, listed_.push_back(&site);
    site.lanes[lane].push_back(address);
  }

  void end_requests() {
    for (Site *site : listed_) {
      size_t most = 0;
      for (auto &lane : site->lanes) most = std::max(most, lane.size());
      for (size_t turn = 0; turn < most; ++turn) site->is_shared ? banks(*site, turn) : sectors(*site, turn);
      if (site->kind != kCounters) add(site->kind, most);
      for (auto &lane : site->lanes) lane.clear();
      site->is_listed = false;
    }
    listed_.clear();
  }

  void end_block() {
    for (auto [sector, bytes] : block_) add(kBlockSectors), add(kBlockBytesUsed, __builtin_popcount(bytes));
    block_.clear();
  }

 private:
  struct Site {
    Counter kind;
    bool is_shared, is_listed = false;
    unsigned size;
    std::vector<uint64_t> lanes[32];
  };
  std::unordered_map<uint64_t, Site> sites_;
  std::vector<Site *> listed_;
  std::unordered_map<uint64_t, uint32_t> block_;  // the bytes used of each 32-byte sector

  void sectors(const Site &site, size_t turn) {
    uint64_t found[32];
    uint32_t bytes[32];
    int count = 0;
    for (auto &lane : site.lanes) {
      if (turn >= lane.size()) continue;
      int i = std::find(found, found + count, lane[turn] / 32) - found;
      if (i == count) found[count] = lane[turn] / 32, bytes[count++] = 0;
      bytes[i] |= ((1ul << site.size) - 1) << lane[turn] % 32;
    }
    for (int i = 0; i < count; ++i) add(kBytesUsed, __builtin_popcount(bytes[i])), block_[found[i]] |= bytes[i];
    add(kSectors, count);
  }

  // Wide accesses are served 128 bytes at a time. Each further word of a bank is one more pass.
  void banks(const Site &site, size_t turn) {
    for (int together = std::min(32u, 128 / site.size), first = 0; first < 32; first += together) {
      uint64_t seen[32];
      int count = 0, words[32] = {}, passes = 1;
      for (int lane = first; lane < first + together; ++lane) {
        if (turn >= site.lanes[lane].size()) continue;
        uint64_t word = site.lanes[lane][turn] / 4;
        if (std::find(seen, seen + count, word) != seen + count) continue;
        seen[count++] = word, passes = std::max(passes, ++words[word % 32]);
      }
      add(kBankConflicts, passes - 1);
    }
  }
};
