/* What the functions of a CUDA library share. The driver is opened at the first call, so the
 * library links and loads where there is none. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "library.h"

enum { OPKILN_CUDA_NO_MEMORY = 2 };

#define OPKILN_DRIVER(X)                                                                     \
  X(cuInit, unsigned)                                                                        \
  X(cuCtxGetCurrent, void **)                                                                \
  X(cuCtxSetCurrent, void *)                                                                 \
  X(cuCtxGetId, void *, unsigned long long *)                                                \
  X(cuDevicePrimaryCtxRetain, void **, int)                                                  \
  X(cuModuleLoadData, void **, const void *)                                                 \
  X(cuModuleUnload, void *)                                                                  \
  X(cuModuleGetFunction, void **, void *, const char *)                                      \
  X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
    unsigned, void *, void **, void **)                                                      \
  X(cuMemAllocAsync, uint64_t *, size_t, void *)                                             \
  X(cuMemFreeAsync, uint64_t, void *)                                                        \
  X(cuMemcpyHtoDAsync_v2, uint64_t, const void *, size_t, void *)                            \
  X(cuMemcpyDtoHAsync_v2, void *, uint64_t, size_t, void *)                                  \
  X(cuStreamSynchronize, void *)
#define OPKILN_DECLARE(name, ...) static int (*opkiln_##name)(__VA_ARGS__);
OPKILN_DRIVER(OPKILN_DECLARE)

/* A kernel's code and constants in one context. */
struct opkiln_resident {
  struct opkiln_resident *next;
  unsigned long long context;
  void *module;
  uint64_t constants;
};
struct opkiln_kernel {
  const char *const *images; /* the newest architecture first, then PTX, then null */
  const char *constants;
  int64_t constant_bytes;
  struct opkiln_resident *residents;
};
struct opkiln_step {
  const char *function;
  int64_t blocks, threads;
  const int *arguments; /* positions in the table of values, then -1 */
  const int *checks;    /* pairs of a status's position and its code, then -1 */
};

static int opkiln_has_driver;
static pthread_mutex_t opkiln_lock = PTHREAD_MUTEX_INITIALIZER;

static void opkiln_open_driver(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
#define OPKILN_FIND(name, ...) \
  if (!driver || !(*(void **)&opkiln_##name = dlsym(driver, #name))) return;
  OPKILN_DRIVER(OPKILN_FIND)
  opkiln_has_driver = !opkiln_cuInit(0);
}

static int opkiln_code(int result) {
  return !result ? 0 : result == OPKILN_CUDA_NO_MEMORY ? OPKILN_NO_MEMORY : OPKILN_DEVICE_FAILURE;
}

/* A thread with no context gets the first GPU's, as it would from the CUDA runtime. */
static int opkiln_context(unsigned long long *id) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  void *context;
  pthread_once(&once, opkiln_open_driver);
  if (!opkiln_has_driver) return OPKILN_UNSUPPORTED_MACHINE;
  int result = opkiln_cuCtxGetCurrent(&context);
  if (!result && !context && !(result = opkiln_cuDevicePrimaryCtxRetain(&context, 0)))
    result = opkiln_cuCtxSetCurrent(context);
  return opkiln_code(result ? result : opkiln_cuCtxGetId(context, id));
}

static int opkiln_load(const struct opkiln_kernel *kernel, struct opkiln_resident *resident,
                       void *stream) {
  const char *const *image = kernel->images;
  while (*image && opkiln_cuModuleLoadData(&resident->module, *image)) image++;
  if (!*image) return OPKILN_UNSUPPORTED_MACHINE;
  size_t size = kernel->constant_bytes;
  int result = size ? opkiln_cuMemAllocAsync(&resident->constants, size, stream) : 0;
  if (size && !result) {
    result = opkiln_cuMemcpyHtoDAsync_v2(resident->constants, kernel->constants, size, stream);
    if (result || (result = opkiln_cuStreamSynchronize(stream)))
      opkiln_cuMemFreeAsync(resident->constants, stream);
  }
  if (result) opkiln_cuModuleUnload(resident->module);
  return opkiln_code(result);
}

/* Finds the kernel in the current context, where the first call loads it for good. */
static int opkiln_find(struct opkiln_kernel *kernel, struct opkiln_resident **found, void *stream) {
  unsigned long long id;
  int code = opkiln_context(&id);
  if (code) return code;
  pthread_mutex_lock(&opkiln_lock);
  struct opkiln_resident *resident = kernel->residents;
  while (resident && resident->context != id) resident = resident->next;
  if (!resident) {
    resident = calloc(1, sizeof *resident);
    code = resident ? opkiln_load(kernel, resident, stream) : OPKILN_NO_MEMORY;
    if (code) {
      free(resident);
    } else {
      resident->context = id, resident->next = kernel->residents;
      kernel->residents = resident;
    }
  }
  pthread_mutex_unlock(&opkiln_lock);
  *found = resident;
  return code;
}

static int opkiln_launch(void *module, const struct opkiln_step *step, uint64_t *values,
                         void *stream) {
  int count = 0;
  while (step->arguments[count] >= 0) count++;
  void *function, *table[count + 1];
  for (int i = 0; i < count; i++) table[i] = &values[step->arguments[i]];
  int result = opkiln_cuModuleGetFunction(&function, module, step->function);
  if (!result)
    result = opkiln_cuLaunchKernel(function, step->blocks, 1, 1, step->threads, 1, 1, 0, stream,
                                   table, NULL);
  for (const int *check = step->checks; !result && *check >= 0; check += 2) {
    int64_t status;
    result = opkiln_cuMemcpyDtoHAsync_v2(&status, values[check[0]], sizeof status, stream);
    if (!result && !(result = opkiln_cuStreamSynchronize(stream)) && status != INT64_MIN)
      return check[1];
  }
  return opkiln_code(result);
}

/* Runs `steps`, which end at one with no function, and frees `arena` after them. */
static int opkiln_run(void *module, const struct opkiln_step *steps, uint64_t *values,
                      uint64_t arena, void *stream) {
  int code = 0;
  for (const struct opkiln_step *step = steps; step->function; step++)
    if (step->blocks > OPKILN_MOST_BLOCKS) code = OPKILN_BAD_DIMENSION;
  for (; !code && steps->function; steps++)
    if (steps->blocks > 0) code = opkiln_launch(module, steps, values, stream);
  if (arena) opkiln_cuMemFreeAsync(arena, stream);
  return code;
}
