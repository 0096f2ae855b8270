// Runs a grid block by block, with a fiber for each thread. A thread runs until it must wait for
// its warp or its block. The kernel calls a hook of this file before each access to memory.
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

#include "counters.h"
#include "matrices.h"
#include "wgmma.h"

namespace {

constexpr int kWarp = 32, kMostThreads = 1024, kMany = -1;
constexpr size_t kStackBytes = 256 << 10, kMostSharedBytes = 99 << 10;

enum State { kReady, kAtWarp, kAtBarrier, kDone };
// An asynchronous copy, which takes effect only when its thread waits for its group.
struct Copy { void *to; const void *from; int size, group; };
struct Fiber {
  jmp_buf context;
  char *stack;
  State state;
  int line;       // of the barrier that it waits at
  int exchanges;  // so far in this block
  uint64_t offered[2];
  const void *site;  // of the warp's operation that it waits at
  void *operands;
  uint64_t turns;  // a hash of the loops that it is in, and of their turns
  int groups;  // of copies, that it has committed
  std::vector<Copy> copies;
  int publications;  // fences so far that let wgmma see its writes
  int product_groups;
  std::vector<Product> products;  // of its warp, if it is the first
};
struct Span { uint64_t start, size; };
// The latest accesses to a byte of shared memory. An epoch lasts from one barrier to the next.
struct Cell { uint64_t written_in, read_in, awaited_since; int writer, reader, publications; };

Fiber fibers[kMostThreads];
Cell cells[kMostSharedBytes];
jmp_buf scheduler;
void (*entry)(void **);
void **arguments;
const Span *spans;  // the shared arrays, then the buffers
int shared_count, span_count, block, thread, thread_count;
uint64_t epoch, first_epoch;
uint64_t voted_in[2];
Mma mma;  // the latest
Counters counters;
char fault[256];

// Saving the signal mask, as swapcontext does, would take a system call.
void wait(State state) {
  fibers[thread].state = state;
  if (!_setjmp(fibers[thread].context)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) void resume(int next) {
  thread = next;
  if (!_setjmp(scheduler)) _longjmp(fibers[next].context, 1);
}

[[noreturn]] void stop(const char *format, ...) {
  va_list values;
  va_start(values, format);
  int length = vsnprintf(fault, sizeof fault, format, values);
  snprintf(fault + length, sizeof fault - length, " (block %d, thread %d)", block, thread);
  _longjmp(scheduler, 1);
}

void live() {
  for (;;) {
    wait(kDone);
    entry(arguments);
  }
}

// Takes a fiber to the top of `live`, where it waits for a block.
__attribute__((noinline)) bool start(int number) {
  Fiber &fiber = fibers[thread = number];
  if (!fiber.stack && !(fiber.stack = (char *)malloc(kStackBytes))) return false;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, kStackBytes};
  makecontext(&context, live, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
  return true;
}

void touch_shared(Cell *cell, size_t size, bool is_write) {
  for (Cell *end = cell + size; cell < end; ++cell) {
    if (cell->awaited_since >= first_epoch)
      stop("a %s of a copy that has not been waited for", is_write ? "write" : "read");
    if (cell->written_in == epoch && cell->writer != thread)
      stop("a race in shared memory: thread %d wrote what this one %s, with no barrier between",
           cell->writer, is_write ? "writes" : "reads");
    if (is_write) {
      if (cell->read_in == epoch && cell->reader != thread)
        stop("a race in shared memory: another thread read what this one writes, with no barrier between");
      cell->written_in = epoch, cell->writer = thread, cell->publications = fibers[thread].publications;
    } else {
      if (cell->written_in < first_epoch)
        stop("a race in shared memory: a read of what no thread is sure to have written");
      cell->reader = cell->read_in == epoch && cell->reader != thread ? kMany : thread;
      cell->read_in = epoch;
    }
  }
}

// Checks an access by the instruction at `code`, and returns its cells if it is to shared memory.
// It counts as a plain load or store, unless `kind` says otherwise.
inline Cell *touch(const void *code, const void *pointer, size_t size, size_t alignment, bool is_write,
                   int kind = -1) {
  uint64_t address = (uint64_t)pointer, shared_before = 0;
  const char *verb = is_write ? "write" : "read";
  if (address & (alignment - 1)) stop("a misaligned %s, which needs a multiple of %zu", verb, alignment);
  if (address - (uint64_t)fibers[thread].stack < kStackBytes) return nullptr;
  for (int i = 0; i < span_count; shared_before += spans[i++].size) {
    uint64_t offset = address - spans[i].start;
    if (offset >= spans[i].size || offset + size > spans[i].size) continue;
    bool is_shared = i < shared_count;
    if (kind < 0) kind = (is_shared ? kSharedLoads : kGlobalLoads) + is_write;
    if (counters.totals && code)
      counters.access(mixed(fibers[thread].turns, (uint64_t)code), Counter(kind), is_shared, thread % kWarp, address, size);
    if (!is_shared) return nullptr;
    touch_shared(cells + shared_before + offset, size, is_write);
    return cells + shared_before + offset;
  }
  stop("a %s of %zu bytes out of bounds", verb, size);
}

Cell *cells_of(const void *pointer) {
  uint64_t shared_before = 0;
  for (int i = 0;; shared_before += spans[i++].size)
    if (uint64_t offset = (uint64_t)pointer - spans[i].start; offset < spans[i].size)
      return cells + shared_before + offset;
}

// Checks wgmma's read of the 16 bytes at an address in shared memory, and returns them.
const void *read_chunk(uint32_t address) {
  uint64_t offset = address;
  for (int i = 0; i < shared_count; offset -= (spans[i++].size + 1023) / 1024 * 1024) {
    if (offset >= spans[i].size) continue;
    const void *chunk = (const char *)spans[i].start + offset;
    const Cell *cell = touch(nullptr, chunk, 16, 16, false);
    for (int n = 0; n < 16; ++n)
      if (cell[n].publications == fibers[cell[n].writer].publications)
        stop("wgmma reads what thread %d wrote, with no proxy fence between", cell[n].writer);
    return chunk;
  }
  stop("wgmma reads out of bounds");
}

// Waits for the warp. Its first thread then gets all their operands, and acts for the others.
template <class T> bool gather(const void *site, T *own, T **all) {
  fibers[thread].site = site, fibers[thread].operands = own;
  wait(kAtWarp);
  if (thread % kWarp) return false;
  for (int i = 0; i < kWarp; ++i) all[i] = (T *)fibers[thread + i].operands;
  return true;
}

// Runs a warp until all its threads are at a barrier or done.
bool run_warp(int first, int end) {
  for (;;) {
    int waiting = 0;
    bool is_over = true;
    for (int i = first; i < end; ++i) {
      resume(i);
      if (*fault) return false;
      waiting += fibers[i].state == kAtWarp && fibers[i].site == fibers[first].site;
      is_over &= fibers[i].state != kAtWarp;
    }
    counters.end_requests();
    if (is_over) return true;
    if (waiting < kWarp) {
      snprintf(fault, sizeof fault, "only %d threads of warp %d reach a warp's operation (block %d)",
               waiting, first / kWarp, block);
      return false;
    }
  }
}

bool run_block() {
  first_epoch = epoch + 1;
  for (Fiber *fiber = fibers; fiber < fibers + thread_count; ++fiber) {
    fiber->turns = fiber->exchanges = fiber->groups = fiber->product_groups = 0;
    fiber->copies.clear(), fiber->products.clear();
  }
  do {
    ++epoch;
    for (int i = 0; i < thread_count; i += kWarp)
      if (!run_warp(i, i + kWarp < thread_count ? i + kWarp : thread_count)) return false;
    for (int i = 1; i < thread_count; ++i) {
      const Fiber &a = fibers[0], &b = fibers[i];
      if (a.state == b.state && (a.state == kDone || a.line == b.line)) continue;
      snprintf(fault, sizeof fault, "not all threads reach the barrier on line %d (block %d, threads 0 and %d)",
               a.state == kDone ? b.line : a.line, block, i);
      return false;
    }
  } while (fibers[0].state != kDone);
  counters.end_block();
  return true;
}

}  // namespace

extern "C" {

// Returns null, or what went wrong. Unless `counts` is null, each `Counter` is added to it.
const char *opkiln_launch(void (*kernel)(void **), void **table, int blocks, int threads,
                          const Span *memory, int shared_arrays, int buffers, uint64_t *counts) {
  static int started;
  size_t shared_bytes = 0;
  for (int i = 0; i < shared_arrays; ++i) shared_bytes += memory[i].size;
  if (threads > kMostThreads) return "a block has more than 1024 threads";
  if (shared_bytes > kMostSharedBytes) return "a block has more than 99 KiB of shared memory";
  entry = kernel, arguments = table, spans = memory, thread_count = threads, *fault = 0;
  shared_count = shared_arrays, span_count = shared_arrays + buffers;
  mma = {}, counters = Counters(), counters.totals = counts;
  for (; started < threads; ++started)
    if (!start(started)) return "there is no memory for the threads' stacks";
  for (block = 0; block < blocks; ++block) {
    if (run_block()) continue;
    started = 0;  // the fibers are left in the middle of the kernel
    return fault;
  }
  return nullptr;
}

unsigned opkiln_thread() { return thread; }
unsigned opkiln_block() { return block; }
unsigned opkiln_threads() { return thread_count; }
uint64_t *opkiln_turns() { return &fibers[thread].turns; }
uint64_t opkiln_mixed(uint64_t hash, uint64_t value) { return mixed(hash, value); }
void opkiln_count_multiply_add() { counters.add(kScalarMultiplyAdds); }

void opkiln_barrier(int line) {
  fibers[thread].line = line;
  counters.add(kBarriers, thread % kWarp == 0);
  wait(kAtBarrier);
}

int opkiln_vote(int line, int value) {
  uint64_t own = epoch;
  if (value) voted_in[own % 2] = own;
  opkiln_barrier(line);
  return voted_in[own % 2] == own;
}

// Offers alternate between two places, as a thread makes its next before the others have looked.
uint64_t opkiln_exchange(const void *site, uint64_t value, int lane) {
  int turn = fibers[thread].exchanges++ & 1;
  fibers[thread].offered[turn] = value, fibers[thread].site = site;
  counters.add(kShuffles, thread % kWarp == 0);
  wait(kAtWarp);
  return fibers[thread / kWarp * kWarp + lane % kWarp].offered[turn];
}

void opkiln_touch(const void *code, const void *address, size_t size, bool is_write) {
  touch(code, address, size, size, is_write);
}

void opkiln_start_copy(void *to, const void *from, int size, bool is_real) {
  const void *code = __builtin_return_address(0);
  if (is_real && touch(code, from, size, size, false, kCounters)) stop("an asynchronous copy from shared memory");
  Cell *cell = touch(code, to, size, size, true, kAsyncCopies);
  if (!cell) stop("an asynchronous copy to what is not shared memory");
  for (int i = 0; i < size; ++i) cell[i].awaited_since = epoch;
  fibers[thread].copies.push_back({to, is_real ? from : nullptr, size, fibers[thread].groups});
}

void opkiln_commit() { ++fibers[thread].groups; }

void opkiln_wait_for_copies(int pending) {
  auto &copies = fibers[thread].copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < fibers[thread].groups - pending; ++copy) {
    copy->from ? memcpy(copy->to, copy->from, copy->size) : memset(copy->to, 0, copy->size);
    Cell *cell = cells_of(copy->to);
    for (int i = 0; i < copy->size; ++i)
      cell[i].awaited_since = 0, cell[i].written_in = epoch, cell[i].publications = fibers[thread].publications;
  }
  copies.erase(copies.begin(), copy);
}

void opkiln_ldmatrix(uint32_t *to, const void *row, bool is_transposed) {
  const void *code = __builtin_return_address(0);
  if (!touch(code, row, 16, 16, false, kMatrixLoads)) stop("ldmatrix of what is not shared memory");
  Rows own = {to, (const uint16_t *)row}, *warp[kWarp];
  if (gather(code, &own, warp)) load_matrices(warp, is_transposed);
}

void opkiln_mma(const char *opcode, void *totals, const uint32_t *a, uint32_t b0, uint32_t b1) {
  Operands own = {totals, a, {b0, b1}}, *warp[kWarp];
  if (!gather(__builtin_return_address(0), &own, warp)) return;
  if (opcode != mma.opcode && !mma.parse(opcode)) stop("%s is no known instruction", opcode);
  mma.run(warp);
  counters.add(kMmas), counters.add(kTensorMultiplyAdds, 16 * 8 * mma.depth);
}

// Each array starts at a multiple of 1,024, as the swizzle of wgmma needs.
unsigned opkiln_shared_address(const void *pointer) {
  uint64_t before = 0;
  for (int i = 0; i < shared_count; before += (spans[i++].size + 1023) / 1024 * 1024)
    if (uint64_t offset = (uint64_t)pointer - spans[i].start; offset < spans[i].size) return before + offset;
  stop("a matrix descriptor of what is not shared memory");
}

void opkiln_publish() { ++fibers[thread].publications; }

// It reads its tiles both now and at the wait, and the totals change only then.
void opkiln_wgmma(const char *opcode, void *totals, const uint32_t *registers, uint64_t a, uint64_t b,
                  bool adds, bool turns_a, bool turns_b) {
  Operands own = {totals, registers}, *warp[kWarp];
  if (!gather(__builtin_return_address(0), &own, warp)) return;
  Product &product = fibers[thread].products.emplace_back();
  if (thread_count % (4 * kWarp)) stop("wgmma needs whole warpgroups");
  if (!product.parse(opcode, turns_a || turns_b)) stop("%s is no known instruction", opcode);
  product.group = fibers[thread].product_groups, product.adds = adds;
  product.start(warp, thread / kWarp % 4, {a, turns_a}, {b, turns_b}, read_chunk);
  counters.add(kMmas), counters.add(kTensorMultiplyAdds, 16 * product.columns * product.depth);
}

void opkiln_wgmma_commit() { ++fibers[thread].product_groups; }

void opkiln_wait_for_products(int pending) {
  int own, *warp[kWarp];
  if (!gather(__builtin_return_address(0), &own, warp)) return;
  auto &products = fibers[thread].products;
  auto product = products.begin();
  for (; product != products.end() && product->group < fibers[thread].product_groups - pending; ++product)
    product->finish(read_chunk);
  products.erase(products.begin(), product);
}

#define OPKILN_HOOKS(size)                                                                        \
  void __tsan_read##size(void *at) { touch(__builtin_return_address(0), at, size, size, false); } \
  void __tsan_write##size(void *at) { touch(__builtin_return_address(0), at, size, size, true); }
OPKILN_HOOKS(1) OPKILN_HOOKS(2) OPKILN_HOOKS(4) OPKILN_HOOKS(8) OPKILN_HOOKS(16)
void __tsan_read_range(void *at, size_t size) { touch(nullptr, at, size, 1, false); }
void __tsan_write_range(void *at, size_t size) { touch(nullptr, at, size, 1, true); }
void __tsan_init() {}
void __tsan_func_entry(void *) {}
void __tsan_func_exit() {}

}  // extern "C"
