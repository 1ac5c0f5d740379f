// What the emulator's runtime offers to a kernel. It includes little, so kernels compile quickly.
#pragma once
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
namespace emulator {

struct Launch {
  size_t blocks, threads, shared_bytes, shared_limit;
  void* stream;
  void (*run)(const void* closure);
  const void* closure;
};
// Runs a grid to its end. Returns false after a fault, which `Failure` describes.
bool Run(const Launch& launch);
const char* Failure();
extern int current_device;

// These are constant for the thread that asks.
__attribute__((const)) unsigned ThreadIndex();
__attribute__((const)) unsigned BlockIndex();

// Records a fault and stops the launch.
[[noreturn]] __attribute__((format(printf, 1, 2))) void Fail(const char* format, ...);

// `line` tells one call in the source from another: all threads must reach the same one.
void Barrier(int line);
void WarpBarrier(int line);
uint64_t Shuffle(int line, unsigned mask, uint64_t bits, int source);
uint32_t Ballot(int line, unsigned mask, bool condition);
int Extreme(int line, unsigned mask, int value, bool greatest);

void* StaticShared(int line, size_t bytes);
void* DynamicShared();
uint32_t SharedOffset(const void* pointer);

// PTX instructions, named by their opcodes. One that is missing here fails the build.
void cp_async_cg_shared_global(uint32_t to, const void* from, size_t bytes, size_t valid);
void cp_async_ca_shared_global(uint32_t to, const void* from, size_t bytes, size_t valid);
void cp_async_commit_group();
void cp_async_wait_group(size_t pending);
inline void cp_async_wait_all() { cp_async_commit_group(), cp_async_wait_group(0); }
void LoadMatrices(uint32_t* out, uint32_t address, bool transposed);
void MultiplyAdd(float* c, const uint32_t* ab, bool bfloat16);
uint16_t ToHalf(float value, bool bfloat16);
float FromHalf(uint16_t bits, bool bfloat16);
float Exp2(float x);

#define EMULATOR_LDMATRIX(name, transposed)                                                \
  inline void name(uint32_t& r0, uint32_t& r1, uint32_t& r2, uint32_t& r3, uint32_t from) { \
    uint32_t out[4];                                                                       \
    LoadMatrices(out, from, transposed);                                                   \
    r0 = out[0], r1 = out[1], r2 = out[2], r3 = out[3];                                    \
  }
EMULATOR_LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_shared_b16, false)
EMULATOR_LDMATRIX(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16, true)

#define EMULATOR_HALVES(type, bfloat16)                                                          \
  inline void mma_sync_aligned_m16n8k16_row_col_f32_##type##_##type##_f32(                       \
      float& d0, float& d1, float& d2, float& d3, uint32_t a0, uint32_t a1, uint32_t a2,         \
      uint32_t a3, uint32_t b0, uint32_t b1, float c0, float c1, float c2, float c3) {           \
    float c[] = {c0, c1, c2, c3};                                                                \
    const uint32_t ab[] = {a0, a1, a2, a3, b0, b1};                                              \
    MultiplyAdd(c, ab, bfloat16);                                                                \
    d0 = c[0], d1 = c[1], d2 = c[2], d3 = c[3];                                                  \
  }                                                                                              \
  inline void cvt_rn_##type##_f32(uint16_t& out, float x) { out = ToHalf(x, bfloat16); }         \
  inline void cvt_rn_##type##x2_f32(uint32_t& out, float high, float low) {                      \
    out = uint32_t(ToHalf(high, bfloat16)) << 16 | ToHalf(low, bfloat16);                        \
  }
EMULATOR_HALVES(f16, false)
EMULATOR_HALVES(bf16, true)

inline void cvt_f32_f16(float& out, uint16_t bits) { out = FromHalf(bits, false); }
inline void ex2_approx_ftz_f32(float& out, float x) { out = Exp2(x); }

}  // namespace emulator
#pragma GCC visibility pop
