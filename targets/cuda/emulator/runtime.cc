// Runs a grid block by block, with a fiber for each thread. A thread runs until it must wait for
// its warp or its block. The kernel calls a hook of this file before each access to memory.
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace {

constexpr int kWarp = 32, kMostThreads = 1024, kMany = -1;
constexpr size_t kStackBytes = 256 << 10, kMostSharedBytes = 48 << 10;

enum State { kReady, kAtWarp, kAtBarrier, kDone };
struct Fiber {
  jmp_buf context;
  char *stack;
  State state;
  int line;       // of the barrier that it waits at
  int exchanges;  // so far in this block
  uint64_t offered[2];
};
struct Span { uint64_t start, size; };
// The latest accesses to a byte of shared memory. An epoch lasts from one barrier to the next.
struct Cell { uint64_t written_in, read_in; int writer, reader; };

Fiber fibers[kMostThreads];
Cell cells[kMostSharedBytes];
jmp_buf scheduler;
void (*entry)(void **);
void **arguments;
const Span *spans;  // the shared arrays, then the buffers
int shared_count, span_count, block, thread, thread_count;
uint64_t epoch, first_epoch;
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
    if (cell->written_in == epoch && cell->writer != thread)
      stop("a race in shared memory: thread %d wrote what this one %s, with no barrier between",
           cell->writer, is_write ? "writes" : "reads");
    if (is_write) {
      if (cell->read_in == epoch && cell->reader != thread)
        stop("a race in shared memory: another thread read what this one writes, with no barrier between");
      cell->written_in = epoch, cell->writer = thread;
    } else {
      if (cell->written_in < first_epoch)
        stop("a race in shared memory: a read of what no thread is sure to have written");
      cell->reader = cell->read_in == epoch && cell->reader != thread ? kMany : thread;
      cell->read_in = epoch;
    }
  }
}

inline void touch(const void *pointer, size_t size, size_t alignment, bool is_write) {
  uint64_t address = (uint64_t)pointer, shared_before = 0;
  const char *verb = is_write ? "write" : "read";
  if (address & (alignment - 1)) stop("a misaligned %s, which needs a multiple of %zu", verb, alignment);
  if (address - (uint64_t)fibers[thread].stack < kStackBytes) return;
  for (int i = 0; i < span_count; shared_before += spans[i++].size) {
    uint64_t offset = address - spans[i].start;
    if (offset >= spans[i].size || offset + size > spans[i].size) continue;
    if (i < shared_count) touch_shared(cells + shared_before + offset, size, is_write);
    return;
  }
  stop("a %s of %zu bytes out of bounds", verb, size);
}

// Runs a warp until all its threads are at a barrier or done.
bool run_warp(int first, int end) {
  for (;;) {
    int waiting = 0;
    for (int i = first; i < end; ++i) {
      resume(i);
      if (*fault) return false;
      waiting += fibers[i].state == kAtWarp;
    }
    if (waiting == 0) return true;
    if (waiting < kWarp) {
      snprintf(fault, sizeof fault, "only %d threads of warp %d reach a warp's operation (block %d)",
               waiting, first / kWarp, block);
      return false;
    }
  }
}

bool run_block() {
  first_epoch = epoch + 1;
  for (int i = 0; i < thread_count; ++i) fibers[i].exchanges = 0;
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
  return true;
}

}  // namespace

extern "C" {

// Returns null, or what went wrong.
const char *opkiln_launch(void (*kernel)(void **), void **table, int blocks, int threads,
                          const Span *memory, int shared_arrays, int buffers) {
  static int started;
  size_t shared_bytes = 0;
  for (int i = 0; i < shared_arrays; ++i) shared_bytes += memory[i].size;
  if (threads > kMostThreads) return "a block has more than 1024 threads";
  if (shared_bytes > kMostSharedBytes) return "a block has more than 48 KiB of shared memory";
  entry = kernel, arguments = table, spans = memory, thread_count = threads, *fault = 0;
  shared_count = shared_arrays, span_count = shared_arrays + buffers;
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
void opkiln_meet_warp() { wait(kAtWarp); }

void opkiln_barrier(int line) {
  fibers[thread].line = line;
  wait(kAtBarrier);
}

// Offers alternate between two places, as a thread makes its next before the others have looked.
uint64_t opkiln_exchange(uint64_t value, int distance) {
  int turn = fibers[thread].exchanges++ & 1;
  fibers[thread].offered[turn] = value;
  wait(kAtWarp);
  return fibers[thread ^ (distance & (kWarp - 1))].offered[turn];
}

void opkiln_touch(const void *address, size_t size, size_t alignment, bool is_write) {
  touch(address, size, alignment, is_write);
}

#define OPKILN_HOOKS(size)                                           \
  void __tsan_read##size(void *at) { touch(at, size, size, false); } \
  void __tsan_write##size(void *at) { touch(at, size, size, true); }
OPKILN_HOOKS(1) OPKILN_HOOKS(2) OPKILN_HOOKS(4) OPKILN_HOOKS(8) OPKILN_HOOKS(16)
void __tsan_read_range(void *at, size_t size) { touch(at, size, 1, false); }
void __tsan_write_range(void *at, size_t size) { touch(at, size, 1, true); }
void __tsan_init() {}
void __tsan_func_entry(void *) {}
void __tsan_func_exit() {}

}  // extern "C"
