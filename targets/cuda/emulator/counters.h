// Counts what a GPU's memory would be asked for. The accesses that the threads of a warp make at
// one place in the code, in the same turn of each loop around it, are one request.
#pragma once
#include <stdint.h>

#include <unordered_map>

// In the order of `Counts` in counts.py.
enum Counter {
  kGlobalLoads, kGlobalStores, kAsyncCopies, kSharedLoads, kSharedStores, kMatrixLoads, kMmas,
  kShuffles, kBarriers, kBytesUsed, kSectors, kBlockBytesUsed, kBlockSectors, kBankConflicts,
  kTensorMultiplyAdds, kScalarMultiplyAdds, kCounters
};

inline uint64_t mixed(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

class Counters {
 public:
  uint64_t *totals = nullptr;  // null while nothing is counted

  void add(Counter which, uint64_t amount = 1) {
    if (totals) totals[which] += amount;
  }

  // `kind` counts the request, unless it is kCounters.
  void access(uint64_t place, Counter kind, bool is_shared, int lane, uint64_t address, unsigned size) {
    Request *request = &requests_[place = mixed(place, kind * 2 + is_shared)];
    while (request->lanes[lane]) request = &requests_[++place];  // a function that is called twice
    request->kind = kind, request->is_shared = is_shared, request->size = size;
    request->lanes[lane] = address;
  }

  void end_requests() {
    if (requests_.empty()) return;
    for (auto &[place, request] : requests_) {
      request.is_shared ? banks(request) : sectors(request);
      if (request.kind != kCounters) add(request.kind);
    }
    requests_ = decltype(requests_)();
  }

  void end_block() {
    for (auto [sector, bytes] : block_) add(kBlockSectors), add(kBlockBytesUsed, __builtin_popcount(bytes));
    block_.clear();
  }

 private:
  struct Request {
    Counter kind;
    bool is_shared;
    unsigned size;
    uint64_t lanes[32];  // each one's address, or 0
  };
  std::unordered_map<uint64_t, Request> requests_;
  std::unordered_map<uint64_t, uint32_t> block_;  // the bytes used of each 32-byte sector

  void sectors(const Request &request) {
    uint64_t found[32];
    uint32_t bytes[32];
    int count = 0;
    for (uint64_t address : request.lanes) {
      if (!address) continue;
      int i = 0;
      while (i < count && found[i] != address / 32) ++i;
      if (i == count) found[count] = address / 32, bytes[count++] = 0;
      bytes[i] |= ((1ul << request.size) - 1) << address % 32;
    }
    for (int i = 0; i < count; ++i) add(kBytesUsed, __builtin_popcount(bytes[i])), block_[found[i]] |= bytes[i];
    add(kSectors, count);
  }

  // Wide accesses are served 128 bytes at a time. Each further word of a bank is one more pass.
  void banks(const Request &request) {
    int together = request.size <= 4 ? 32 : 128 / request.size;
    for (const uint64_t *first = request.lanes; first < request.lanes + 32; first += together) {
      int words[32] = {}, passes = 1;
      for (const uint64_t *lane = first; lane < first + together; ++lane) {
        const uint64_t *same = first;
        while (*same / 4 != *lane / 4) ++same;
        if (*lane && same == lane && ++words[*lane / 4 % 32] > passes) ++passes;
      }
      add(kBankConflicts, passes - 1);
    }
  }
};
