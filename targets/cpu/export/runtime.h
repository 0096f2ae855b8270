/* What the functions of an exported library share. Its one generated C file includes this. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#ifdef __aarch64__
#include <sys/auxv.h>
#else
#include <cpuid.h>
#include <unistd.h>
#endif

#include "cores.h"
#include "library.h"

typedef void (*opkiln_function)(void **, int64_t *, void *, int64_t, int64_t);

struct opkiln_step {
  opkiln_function function;
  int64_t tasks, threads, claim;
};

struct opkiln_plan {
  struct opkiln_step *steps;
  int64_t step_count;
  int64_t *dimensions;
  int64_t status_count, scratch_offset, scratch_bytes;
};

int64_t opkiln_pool_run(struct opkiln_plan *, void **buffers, void *arena, void *openmp);
void opkiln_pool_reset(void (*place)(pthread_t));
void opkiln_pool_close(void);

/* One arena is kept between calls, which spares the next call its page faults. */
struct opkiln_arena {
  int64_t capacity;
  char bytes[] __attribute__((aligned(OPKILN_ALIGNMENT)));
};
static struct opkiln_arena *opkiln_spare;

static struct opkiln_arena *opkiln_take_arena(int64_t size) {
  struct opkiln_arena *arena = __atomic_exchange_n(&opkiln_spare, NULL, __ATOMIC_ACQ_REL);
  if (arena && arena->capacity >= size) return arena;
  free(arena);
  const size_t huge_page = 2 << 20, total = sizeof *arena + (size_t)size;
  void *memory;
  if (size > OPKILN_MAX_ELEMENTS ||
      posix_memalign(&memory, total < huge_page ? OPKILN_ALIGNMENT : huge_page, total))
    return NULL;
  if (total >= huge_page) madvise(memory, total, MADV_HUGEPAGE);
  arena = memory;
  arena->capacity = size;
  return arena;
}

static void opkiln_give_arena(struct opkiln_arena *arena) {
  free(__atomic_exchange_n(&opkiln_spare, arena, __ATOMIC_ACQ_REL));
}

/* Runs `plan` and gives `arena` back. A check that fails returns a code from `first_fault` on. */
static int opkiln_run(struct opkiln_plan *plan, void **buffers, struct opkiln_arena *arena,
                      int first_fault) {
  int64_t kept = 0;
  for (int64_t i = 0; i < plan->step_count; i++) {
    plan->steps[i].claim = plan->steps[i].tasks; /* nothing stops a call from C */
    if (plan->steps[i].tasks > 0) plan->steps[kept++] = plan->steps[i];
  }
  plan->step_count = kept;
  int64_t fault = opkiln_pool_run(plan, buffers, arena->bytes, NULL);
  opkiln_give_arena(arena);
  return fault ? first_fault + (int)fault - 1 : 0;
}

#ifdef __x86_64__
static inline uint32_t opkiln_cpuid(unsigned leaf, unsigned subleaf, int position) {
  unsigned words[4] = {0};
  __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3);
  return words[position];
}

/* Returns XCR0, which says what registers the system saves. */
static inline uint32_t opkiln_saved_state(void) {
  uint32_t state = 0;
  if (opkiln_cpuid(1, 0, 2) & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(state) : "c"(0) : "edx");
  return state;
}
#endif

/* Gives a worker all the usable cores: it may have inherited one that OpenMP bound us to. */
static void opkiln_place(pthread_t worker) {
  cpu_set_t cores;
  if (opkiln_usable_cores(&cores)) pthread_setaffinity_np(worker, sizeof cores, &cores);
}

static void opkiln_reset(void) { opkiln_pool_reset(opkiln_place); }

static int opkiln_supported;
static int64_t opkiln_threads;

__attribute__((constructor)) static void opkiln_open(void) {
  opkiln_supported = OPKILN_CPU_TEST;
  const char *text = getenv("OPKILN_NUM_THREADS");
  cpu_set_t cores;
  opkiln_threads = text ? strtol(text, NULL, 10) : 0;
  if (opkiln_threads < 1)
    opkiln_threads = opkiln_min(opkiln_max(opkiln_usable_cores(&cores), 1),
                                opkiln_quota("/proc/self/cgroup", "/sys/fs/cgroup"));
  opkiln_threads = opkiln_min(opkiln_threads, OPKILN_MAX_THREADS);
  opkiln_reset();
  pthread_atfork(NULL, NULL, opkiln_reset);
}

__attribute__((destructor)) static void opkiln_close(void) {
  opkiln_pool_close();
  opkiln_give_arena(NULL);
}
