/* A stand-in for the CUDA driver, with two GPUs whose memory is the host's. It is compiled against
 * the real header, and hands each launch to the emulator through `on_launch`. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

int (*on_launch)(const char *image, const char *name, unsigned blocks, unsigned threads,
                 void **arguments, void *stream, long device);
long allocations;
static __thread CUcontext stack[8];
static __thread int depth;
struct CUfunc_st { const char *image, *name; };

#define NEEDS_CONTEXT if (!stack[depth]) return CUDA_ERROR_INVALID_CONTEXT
CUresult cuInit(unsigned flags) { return 0; }
CUresult cuGetErrorString(CUresult code, const char **text) { *text = "refused"; return 0; }
CUresult cuDeviceGetCount(int *count) { *count = 2; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = 132;
  else if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = 9;
  else if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = 0;
  else return CUDA_ERROR_INVALID_VALUE;
  return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d) { *c = (CUcontext)(d + 1L); return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { stack[++depth] = context; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { *context = stack[depth--]; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = stack[depth]; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { stack[depth] = context; return 0; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { *id = (long)context; return 0; }
CUresult cuCtxSynchronize(void) { NEEDS_CONTEXT; return 0; }
CUresult cuStreamSynchronize(CUstream stream) { NEEDS_CONTEXT; return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  NEEDS_CONTEXT;
  *module = (CUmodule)strdup(image);
  return 0;
}
CUresult cuModuleUnload(CUmodule module) { free(module); return 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *(*function = malloc(sizeof **function)) = (struct CUfunc_st){(char *)module, strdup(name)};
  return 0;
}
CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **table, void **extra) {
  NEEDS_CONTEXT;
  if (!gx || gy * gz * by * bz != 1 || shared || extra) return CUDA_ERROR_INVALID_VALUE;
  return on_launch(f->image, f->name, gx, bx, table, stream, (long)stack[depth] - 1);
}
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
  NEEDS_CONTEXT;
  allocations++;
  return posix_memalign((void **)address, 256, size) ? CUDA_ERROR_OUT_OF_MEMORY : 0;
}
CUresult cuMemFreeAsync(CUdeviceptr at, CUstream s) { allocations--; free((void *)at); return 0; }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  memcpy((void *)to, from, size);
  return 0;
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  memcpy(to, (void *)from, size);
  return 0;
}
CUresult cuEventCreate(CUevent *event, unsigned flags) { return 0; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return 0; }
CUresult cuEventSynchronize(CUevent event) { return 0; }
CUresult cuEventDestroy(CUevent event) { return 0; }
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent a, CUevent b) { *milliseconds = 1; return 0; }
