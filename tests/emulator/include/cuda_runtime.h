// Stands in for NVIDIA's header of this name: as much of CUDA as the generated source uses.
#pragma once
#include "emulator.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __restrict__  // Another thread may run at any barrier.
#define EMULATOR_UNCHECKED __attribute__((no_sanitize("thread", "undefined")))

struct dim3 {
  size_t x, y, z;
  dim3(size_t x = 1, size_t y = 1, size_t z = 1) : x(x), y(y), z(z) {}
};
struct EmulatorIndex {
  unsigned x;
};
#define threadIdx (EmulatorIndex{emulator::ThreadIndex()})
#define blockIdx (EmulatorIndex{emulator::BlockIndex()})

// A GPU faults on a vector that is not aligned to its size, up to 16 bytes.
template <class Vector>
__forceinline__ Vector& EmulatorAligned(Vector& vector) {
  uintptr_t address = uintptr_t(&vector);
  asm("" : "+r"(address));  // Keeps the compiler from assuming the answer.
  if (address % alignof(Vector)) emulator::Fail("misaligned vector access");
  return vector;
}
#define EMULATOR_VECTORS(name, T)                                                              \
  struct alignas(2 * sizeof(T)) name##2 {                                                      \
    T x, y;                                                                                    \
    name##2(T x, T y) : x(x), y(y) {}                                                          \
    name##2(const name##2 & v) : x(EmulatorAligned(v).x), y(v.y) {}                            \
    void operator=(const name##2 & v) { EmulatorAligned(*this).x = v.x, y = v.y; }             \
  };                                                                                           \
  struct alignas(16) name##4 {                                                                 \
    T x, y, z, w;                                                                              \
    name##4(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}                                    \
    name##4(const name##4 & v) : x(EmulatorAligned(v).x), y(v.y), z(v.z), w(v.w) {}            \
    void operator=(const name##4 & v) {                                                        \
      EmulatorAligned(*this).x = v.x, y = v.y, z = v.z, w = v.w;                               \
    }                                                                                          \
  };                                                                                           \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                                   \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(double, double)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)

extern "C" {
float expf(float), exp2f(float), logf(float), log2f(float), tanhf(float), sqrtf(float);
float fabsf(float), fmaf(float, float, float), fmaxf(float, float), fminf(float, float);
double exp(double), log(double), tanh(double), sqrt(double);
double fabs(double), fma(double, double, double), fmax(double, double), fmin(double, double);
}
#define __expf expf
#define __logf logf
#define __popc __builtin_popcount
#define __ffs __builtin_ffs

// CUDA's floating-point versions drop a NaN operand.
inline float max(float a, float b) { return a > b || b != b ? a : b; }
inline float min(float a, float b) { return a < b || b != b ? a : b; }
inline double max(double a, double b) { return fmax(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
template <class T>
T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}

inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }

template <class T>
EMULATOR_UNCHECKED T EmulatorShuffle(int line, unsigned mask, T value, int source) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = emulator::Shuffle(line, mask, bits, source);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
#define __shfl_sync(mask, value, lane) EmulatorShuffle(__LINE__, mask, value, lane)
#define __shfl_xor_sync(mask, value, bits) __shfl_sync(mask, value, threadIdx.x ^ (bits))
#define __ballot_sync(mask, condition) emulator::Ballot(__LINE__, mask, condition)
#define __reduce_min_sync(mask, value) emulator::Extreme(__LINE__, mask, value, false)
#define __reduce_max_sync(mask, value) emulator::Extreme(__LINE__, mask, value, true)
#define __syncthreads() emulator::Barrier(__LINE__)
#define __syncwarp() emulator::WarpBarrier(__LINE__)
#define __cvta_generic_to_shared emulator::SharedOffset

// The calls that the generated launcher makes.
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure, cudaErrorCudartUnloading };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct EmulatorStream*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};
static size_t emulator_shared_limit = 48 << 10;  // A translation unit has one kernel.

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return emulator::Failure(); }
inline cudaError_t cudaGetDevice(int* id) { return *id = emulator::current_device, cudaSuccess; }
inline cudaError_t cudaSetDevice(int id) { return emulator::current_device = id, cudaSuccess; }
template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, size_t bytes) {
  return emulator_shared_limit = bytes, cudaSuccess;
}

template <class Closure>
EMULATOR_UNCHECKED void EmulatorCall(const void* closure) {
  (*static_cast<const Closure*>(closure))();
}
template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Parameters... arguments) {
  auto call = [=]() EMULATOR_UNCHECKED { kernel(arguments...); };
  const bool ran = emulator::Run({config->gridDim.x, config->blockDim.x, config->dynamicSmemBytes,
                                  emulator_shared_limit, config->stream,
                                  EmulatorCall<decltype(call)>, &call});
  return ran ? cudaSuccess : cudaErrorLaunchFailure;
}
