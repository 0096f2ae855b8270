/* What the functions of a CUDA library share. The driver is opened at the first call, so the
 * library links and loads where there is none. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "library.h"

/* Values from cuda.h. */
enum {
  OPKILN_CUDA_ERROR_OUT_OF_MEMORY = 2,
  OPKILN_CUDA_ERROR_INVALID_IMAGE = 200,
  OPKILN_CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
  OPKILN_CUDA_ERROR_INVALID_PTX = 218,
  OPKILN_CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
  OPKILN_CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115,
  OPKILN_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  OPKILN_CU_MEM_ALLOCATION_TYPE_PINNED = 1,
  OPKILN_CU_MEM_LOCATION_TYPE_DEVICE = 1,
  OPKILN_CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,
  OPKILN_CU_STREAM_NON_BLOCKING = 1,
  OPKILN_CU_STREAM_CAPTURE_MODE_RELAXED = 2,
};

#define OPKILN_DRIVER(X)                                                                     \
  X(cuInit, unsigned)                                                                        \
  X(cuDriverGetVersion, int *)                                                               \
  X(cuDeviceGetAttribute, int *, int, int)                                                   \
  X(cuCtxGetCurrent, void **)                                                                \
  X(cuCtxSetCurrent, void *)                                                                 \
  X(cuCtxGetId, void *, unsigned long long *)                                                \
  X(cuCtxGetDevice, int *)                                                                   \
  X(cuDevicePrimaryCtxRetain, void **, int)                                                  \
  X(cuModuleLoadData, void **, const void *)                                                 \
  X(cuModuleUnload, void *)                                                                  \
  X(cuModuleGetFunction, void **, void *, const char *)                                      \
  X(cuFuncSetAttribute, void *, int, int)                                                    \
  X(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
    unsigned, void *, void **, void **)                                                      \
  X(cuMemPoolCreate, void **, const void *)                                                  \
  X(cuMemPoolSetAttribute, void *, int, void *)                                              \
  X(cuMemAllocFromPoolAsync, uint64_t *, size_t, void *, void *)                             \
  X(cuMemFreeAsync, uint64_t, void *)                                                        \
  X(cuMemAlloc_v2, uint64_t *, size_t)                                                       \
  X(cuMemFree_v2, uint64_t)                                                                  \
  X(cuMemAllocHost_v2, int64_t **, size_t)                                                   \
  X(cuMemcpyHtoDAsync_v2, uint64_t, const void *, size_t, void *)                            \
  X(cuMemcpyDtoHAsync_v2, void *, uint64_t, size_t, void *)                                  \
  X(cuStreamCreate, void **, unsigned)                                                       \
  X(cuStreamSynchronize, void *)                                                             \
  X(cuStreamIsCapturing, void *, int *)                                                      \
  X(cuThreadExchangeStreamCaptureMode, int *)
#define OPKILN_DECLARE(name, ...) static int (*opkiln_##name)(__VA_ARGS__);
OPKILN_DRIVER(OPKILN_DECLARE)

/* What the library's kernels share in one context. */
struct opkiln_gpu {
  struct opkiln_gpu *next;
  unsigned long long context;
  void *stream; /* which no graph captures */
  void *pool;   /* null if the GPU has no pools */
};
/* A kernel's code and constants in one context. */
struct opkiln_resident {
  struct opkiln_resident *next;
  const struct opkiln_kernel *kernel;
  struct opkiln_gpu *gpu;
  void *module;
  uint64_t constants;
  int64_t *latches; /* host memory, where graphs leave the status of each failed index check */
};
struct opkiln_kernel {
  const char *const *images; /* the newest architecture first, then PTX, then null */
  const char *constants;
  int64_t constant_bytes;
  int checks, first_fault; /* the count of its index checks, and the first one's code */
  struct opkiln_resident *residents;
};
struct opkiln_step {
  const char *function;
  int64_t blocks, threads, dynamic_bytes;
  const int *arguments; /* positions in the table of values, then -1 */
  const int *checks;    /* pairs of a status's position and its code, then -1 */
};

static int opkiln_driver_code = OPKILN_UNSUPPORTED_MACHINE;
static struct opkiln_gpu *opkiln_gpus;
static pthread_mutex_t opkiln_lock = PTHREAD_MUTEX_INITIALIZER;

static int opkiln_code(int result) {
  if (result == OPKILN_CUDA_ERROR_OUT_OF_MEMORY) return OPKILN_NO_MEMORY;
  return result ? OPKILN_DEVICE_FAILURE : 0;
}

static void opkiln_open_driver(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return;
  opkiln_driver_code = OPKILN_OLD_DRIVER;
#define OPKILN_FIND(name, ...) \
  if (!(*(void **)&opkiln_##name = dlsym(driver, #name))) return;
  OPKILN_DRIVER(OPKILN_FIND)
  int code = opkiln_code(opkiln_cuInit(0));
  opkiln_driver_code = code == OPKILN_DEVICE_FAILURE ? OPKILN_UNSUPPORTED_MACHINE : code;
}

/* A thread with no context gets the first GPU's, as it would from the CUDA runtime. */
static int opkiln_context(unsigned long long *id) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  void *context;
  pthread_once(&once, opkiln_open_driver);
  if (opkiln_driver_code) return opkiln_driver_code;
  int result = opkiln_cuCtxGetCurrent(&context);
  if (!result && !context && !(result = opkiln_cuDevicePrimaryCtxRetain(&context, 0)))
    result = opkiln_cuCtxSetCurrent(context);
  return opkiln_code(result ? result : opkiln_cuCtxGetId(context, id));
}

/* The default pool would give its memory back at each synchronisation. */
static int opkiln_create_pool(void **pool) {
  int device, has_pools, result = opkiln_cuCtxGetDevice(&device);
  if (!result)
    result = opkiln_cuDeviceGetAttribute(&has_pools,
                                         OPKILN_CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, device);
  if (result || !has_pools) return result;
  _Alignas(8) int properties[22] = {OPKILN_CU_MEM_ALLOCATION_TYPE_PINNED, 0,
                                    OPKILN_CU_MEM_LOCATION_TYPE_DEVICE, device};
  uint64_t kept = OPKILN_POOL_KEEPS_BYTES;
  if ((result = opkiln_cuMemPoolCreate(pool, properties))) return result;
  return opkiln_cuMemPoolSetAttribute(*pool, OPKILN_CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept);
}

static int opkiln_find_gpu(unsigned long long context, struct opkiln_gpu **found) {
  for (*found = opkiln_gpus; *found; *found = (*found)->next)
    if ((*found)->context == context) return 0;
  struct opkiln_gpu gpu = {opkiln_gpus, context};
  int result = opkiln_create_pool(&gpu.pool);
  if (!result) result = opkiln_cuStreamCreate(&gpu.stream, OPKILN_CU_STREAM_NON_BLOCKING);
  if (result) return opkiln_code(result);
  if (!(*found = malloc(sizeof gpu))) return OPKILN_NO_MEMORY;
  *(opkiln_gpus = *found) = gpu;
  return 0;
}

static int opkiln_allocate(struct opkiln_gpu *gpu, uint64_t *address, size_t size, void *stream) {
  if (gpu->pool) return opkiln_cuMemAllocFromPoolAsync(address, size, gpu->pool, stream);
  return opkiln_cuMemAlloc_v2(address, size);
}

static void opkiln_free(struct opkiln_gpu *gpu, uint64_t address, void *stream) {
  if (address && gpu->pool) opkiln_cuMemFreeAsync(address, stream);
  if (address && !gpu->pool && !opkiln_cuStreamSynchronize(stream)) opkiln_cuMemFree_v2(address);
}

static int opkiln_load_module(const char *const *image, void **module) {
  int result, version = 0;
  do result = opkiln_cuModuleLoadData(module, *image);
  while (result && result != OPKILN_CUDA_ERROR_OUT_OF_MEMORY && *++image);
  if (result == OPKILN_CUDA_ERROR_UNSUPPORTED_PTX_VERSION) return OPKILN_OLD_DRIVER;
  if (result != OPKILN_CUDA_ERROR_NO_BINARY_FOR_GPU && result != OPKILN_CUDA_ERROR_INVALID_PTX &&
      result != OPKILN_CUDA_ERROR_INVALID_IMAGE)
    return opkiln_code(result);
  opkiln_cuDriverGetVersion(&version);
  return version < OPKILN_LEAST_DRIVER ? OPKILN_OLD_DRIVER : OPKILN_WRONG_ARCHITECTURE;
}

static int opkiln_load(struct opkiln_resident *resident, unsigned long long context) {
  const struct opkiln_kernel *kernel = resident->kernel;
  int code = opkiln_find_gpu(context, &resident->gpu);
  if (code || (code = opkiln_load_module(kernel->images, &resident->module))) return code;
  size_t size = kernel->constant_bytes;
  void *stream = resident->gpu->stream;
  int result = size ? opkiln_allocate(resident->gpu, &resident->constants, size, stream) : 0;
  if (size && !result)
    result = opkiln_cuMemcpyHtoDAsync_v2(resident->constants, kernel->constants, size, stream);
  if (size && !result) result = opkiln_cuStreamSynchronize(stream);
  if (kernel->checks && !result)
    result = opkiln_cuMemAllocHost_v2(&resident->latches, kernel->checks * sizeof(int64_t));
  for (int i = 0; !result && i < kernel->checks; i++) resident->latches[i] = INT64_MIN;
  if (result) {
    opkiln_free(resident->gpu, resident->constants, stream);
    opkiln_cuModuleUnload(resident->module);
  }
  return opkiln_code(result);
}

/* Finds the kernel in the current context, where the first call loads it for good. An index check
 * that has failed in a graph since the last call is reported now. */
static int opkiln_find(struct opkiln_kernel *kernel, struct opkiln_resident **found) {
  unsigned long long id;
  int code = opkiln_context(&id);
  if (code) return code;
  pthread_mutex_lock(&opkiln_lock);
  struct opkiln_resident *resident = kernel->residents;
  while (resident && resident->gpu->context != id) resident = resident->next;
  if (!resident && !(resident = calloc(1, sizeof *resident))) code = OPKILN_NO_MEMORY;
  if (resident && !resident->kernel) {
    int mode = OPKILN_CU_STREAM_CAPTURE_MODE_RELAXED; /* or a capture would forbid loading */
    resident->kernel = kernel, resident->next = kernel->residents;
    opkiln_cuThreadExchangeStreamCaptureMode(&mode);
    if ((code = opkiln_load(resident, id))) free(resident);
    else kernel->residents = resident;
    opkiln_cuThreadExchangeStreamCaptureMode(&mode);
  }
  for (int i = 0; !code && i < kernel->checks; i++)
    if (__atomic_exchange_n(resident->latches + i, INT64_MIN, __ATOMIC_RELAXED) != INT64_MIN)
      code = kernel->first_fault + i;
  pthread_mutex_unlock(&opkiln_lock);
  *found = resident;
  return code;
}

static int opkiln_start(void *module, const struct opkiln_step *step, void **table, void *stream) {
  void *function;
  int result = opkiln_cuModuleGetFunction(&function, module, step->function);
  if (!result && step->dynamic_bytes)
    result = opkiln_cuFuncSetAttribute(
        function, OPKILN_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, step->dynamic_bytes);
  if (result) return result;
  return opkiln_cuLaunchKernel(function, step->blocks, 1, 1, step->threads, 1, 1,
                               step->dynamic_bytes, stream, table, NULL);
}

static int opkiln_launch(struct opkiln_resident *resident, const struct opkiln_step *step,
                         uint64_t *values, void *stream) {
  int count = 0, is_captured = 0;
  while (step->arguments[count] >= 0) count++;
  void *module = resident->module, *table[count + 1];
  for (int i = 0; i < count; i++) table[i] = &values[step->arguments[i]];
  int result = opkiln_start(module, step, table, stream);
  if (!result && *step->checks >= 0) result = opkiln_cuStreamIsCapturing(stream, &is_captured);
  for (const int *check = step->checks; !result && *check >= 0; check += 2) {
    int64_t status, *latch = resident->latches + (check[1] - resident->kernel->first_fault);
    if (is_captured) {
      struct opkiln_step latching = {"opkiln_latch", 1, 1};
      result = opkiln_start(module, &latching, (void *[]){values + *check, &latch}, stream);
      continue;
    }
    result = opkiln_cuMemcpyDtoHAsync_v2(&status, values[check[0]], sizeof status, stream);
    if (!result && !(result = opkiln_cuStreamSynchronize(stream)) && status != INT64_MIN)
      return check[1];
  }
  return opkiln_code(result);
}

/* Runs `steps`, which end at one with no function, and frees `arena` after them. */
static int opkiln_run(struct opkiln_resident *resident, const struct opkiln_step *steps,
                      uint64_t *values, uint64_t arena, void *stream) {
  int code = 0;
  for (const struct opkiln_step *step = steps; step->function; step++)
    if (step->blocks > OPKILN_MOST_BLOCKS) code = OPKILN_BAD_DIMENSION;
  for (; !code && steps->function; steps++)
    if (steps->blocks > 0) code = opkiln_launch(resident, steps, values, stream);
  opkiln_free(resident->gpu, arena, stream);
  return code;
}
