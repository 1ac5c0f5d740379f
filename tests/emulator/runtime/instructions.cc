// The PTX instructions that kernels use, after the PTX ISA's descriptions.
#include <cmath>
#include <cstring>
#include <vector>

#include "internal.h"

namespace emulator {
namespace {

struct Copy {
  char* to;
  const void* from;
  size_t bytes, valid, group;
};
struct Copies {
  std::vector<Copy> pending;
  size_t committed;
} copies[kMaxThreads];

// The destination is undefined from the issue to the wait, so it holds poison all that time.
void BeginCopy(uint32_t offset, const void* from, size_t bytes, size_t valid) {
  if (offset % bytes || uintptr_t(from) % bytes) Fail("misaligned cp.async");
  if (valid > bytes) Fail("a cp.async's source is larger than its destination");
  char* to = SharedAddress(offset);
  Check(from, valid, Access::kRead);
  Check(to, bytes, Access::kBeginCopy);
  std::memset(to, kPoison, bytes);
  Copies& mine = copies[current_thread];
  mine.pending.push_back({to, from, bytes, valid, mine.committed});
}

struct Rows {
  uint16_t row[8];
  uint32_t* out;
};
// Lanes 8m to 8m + 7 hold the rows of matrix m. Lane l gets row l / 4, from column 2 * (l % 4).
template <bool kTransposed>
void DealMatrices(void* const* all) {
  auto lane = [&](int l) { return static_cast<Rows*>(all[l]); };
  for (int m = 0; m < 4; ++m) {
    auto at = [&](int r, int c) -> uint32_t {
      return kTransposed ? lane(8 * m + c)->row[r] : lane(8 * m + r)->row[c];
    };
    for (int l = 0; l < kWarp; ++l) {
      lane(l)->out[m] = at(l / 4, l % 4 * 2) | at(l / 4, l % 4 * 2 + 1) << 16;
    }
  }
}

struct Fragments {
  float* c;
  const uint32_t* ab;
};
// The layouts are those of "Matrix Fragments for mma.m16n8k16 with floating point type".
template <bool kBfloat16>
void MultiplyTiles(void* const* all) {
  auto lane = [&](int l) { return static_cast<Fragments*>(all[l]); };
  float a[16][16], b[16][8], d[16][8] = {};
  for (int l = 0; l < kWarp; ++l) {
    auto in = [&](int i) { return FromHalf(lane(l)->ab[i / 2] >> i % 2 * 16, kBfloat16); };
    const int group = l / 4, pair = l % 4 * 2;
    for (int i = 0; i < 8; ++i) a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = in(i);
    for (int i = 0; i < 4; ++i) b[pair + i % 2 + i / 2 * 8][group] = in(8 + i);
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 1
      for (int n = 0; n < 8; ++n) d[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int l = 0; l < kWarp; ++l) {
    for (int i = 0; i < 4; ++i) lane(l)->c[i] += d[l / 4 + i / 2 * 8][l % 4 * 2 + i % 2];
  }
}

float FromBits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
uint32_t ToBits(float value) { return __builtin_bit_cast(uint32_t, value); }

// Drops the low `count` bits, rounding to the nearest and ties to even.
uint32_t RoundOff(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

}  // namespace

void cp_async_cg_shared_global(uint32_t to, const void* from, size_t bytes, size_t valid) {
  BeginCopy(to, from, bytes, valid);
}
void cp_async_ca_shared_global(uint32_t to, const void* from, size_t bytes, size_t valid) {
  BeginCopy(to, from, bytes, valid);
}
void cp_async_commit_group() { ++copies[current_thread].committed; }

void cp_async_wait_group(size_t still_pending) {
  Copies& mine = copies[current_thread];
  auto copy = mine.pending.begin();
  for (; copy != mine.pending.end() && copy->group + still_pending < mine.committed; ++copy) {
    Check(copy->to, copy->bytes, Access::kEndCopy);
    std::memset(copy->to, 0, copy->bytes);
    if (copy->valid) std::memcpy(copy->to, copy->from, copy->valid);
  }
  mine.pending.erase(mine.pending.begin(), copy);
}

void ForgetCopies(int threads) {
  for (int t = 0; t < threads; ++t) copies[t].pending.clear();
}

void LoadMatrices(uint32_t* out, uint32_t address, bool transposed) {
  if (address % 16) Fail("misaligned ldmatrix");
  Rows mine{{}, out};
  Check(SharedAddress(address), sizeof mine.row, Access::kRead);
  std::memcpy(mine.row, SharedAddress(address), sizeof mine.row);
  Collective(transposed ? DealMatrices<true> : DealMatrices<false>, &mine);
}

void MultiplyAdd(float* c, const uint32_t* ab, bool bfloat16) {
  Fragments mine{c, ab};
  Collective(bfloat16 ? MultiplyTiles<true> : MultiplyTiles<false>, &mine);
}

uint16_t ToHalf(float value, bool bfloat16) {
  if (value != value) return 0x7FFF;
  if (bfloat16) return RoundOff(ToBits(value), 16);
  const uint32_t sign = ToBits(value) >> 16 & 0x8000;
  const float size = std::fabs(value);
  if (size >= 65520.0f) return sign | 0x7C00;
  if (size < 0x1p-14f) return sign | uint32_t(std::nearbyint(size * 0x1p24f));
  return sign | RoundOff(ToBits(size) - (112u << 23), 13);
}

float FromHalf(uint16_t bits, bool bfloat16) {
  if (bfloat16) return FromBits(uint32_t(bits) << 16);
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, size = bits & 0x7FFF;
  if (size < 0x400) return FromBits(sign | ToBits(size * 0x1p-24f));
  return FromBits(sign | ((size << 13) + ((size < 0x7C00 ? 112u : 224u) << 23)));
}

float Exp2(float x) { return x < -126.0f ? 0.0f : std::exp2(x); }

}  // namespace emulator
