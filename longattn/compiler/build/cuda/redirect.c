/* Stands between the launchers and the CUDA runtime, so that the simulator can run the very
 * library that ships. The linker's --wrap sends the launchers' calls here, and each goes straight
 * on to the runtime unless `longattn_redirect_cuda` was called. */
#include <stdlib.h>

struct Runtime {
  void (*add_kernel)(const void* kernel, const char* name);
  int (*get_device)(int* device);
  int (*set_device)(int device);
  int (*get_last_error)(void);
  const char* (*get_error_string)(int error);
  int (*set_attribute)(const void* kernel, int attribute, int value);
  int (*launch)(const void* config, const void* kernel, void** arguments);
};

static const struct Runtime* other;

#define WRAP(Result, name, member, parameters, arguments)             \
  Result __real_##name parameters;                                    \
  Result __wrap_##name parameters {                                   \
    return other ? other->member arguments : __real_##name arguments; \
  }

WRAP(int, cudaGetDevice, get_device, (int* device), (device))
WRAP(int, cudaSetDevice, set_device, (int device), (device))
WRAP(int, cudaGetLastError, get_last_error, (void), ())
WRAP(const char*, cudaGetErrorString, get_error_string, (int error), (error))
WRAP(int, cudaFuncSetAttribute, set_attribute, (const void* kernel, int attribute, int value),
     (kernel, attribute, value))
WRAP(int, cudaLaunchKernelExC, launch, (const void* config, const void* kernel, void** arguments),
     (config, kernel, arguments))

/* A launch names its kernel by an address, which nvcc's code registers as the library loads. */
static struct Kernel {
  const void* address;
  const char* name;
  struct Kernel* next;
}* kernels;

void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, void*, void*,
                                   void*, void*, int*);

void __wrap___cudaRegisterFunction(void** binary, const char* address, char* function,
                                   const char* name, int limit, void* thread, void* block,
                                   void* block_size, void* grid_size, int* warp_size) {
  struct Kernel* kernel = malloc(sizeof *kernel);
  if (kernel) {
    *kernel = (struct Kernel){address, name, kernels};
    kernels = kernel;
  }
  __real___cudaRegisterFunction(binary, address, function, name, limit, thread, block, block_size,
                                grid_size, warp_size);
}

void longattn_redirect_cuda(const struct Runtime* runtime) {
  other = runtime;
  for (const struct Kernel* kernel = kernels; kernel; kernel = kernel->next) {
    runtime->add_kernel(kernel->address, kernel->name);
  }
}
