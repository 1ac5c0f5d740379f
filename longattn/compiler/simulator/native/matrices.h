// Tensor cores, and the loads and stores of their fragments.
//
// Read across its lanes, one register of a fragment is a matrix of 8 rows of 16 bytes, row by row.
#pragma once
#include "memory.h"

using Floats = f32 __attribute__((ext_vector_type(8)));
using Halves = u16 __attribute__((ext_vector_type(64)));

// Of 8 by 8 elements.
INLINE void transpose(Row& matrix) {
  Halves x;
  memcpy(&x, &matrix, sizeof x);
#define COLUMN(c) c, c + 8, c + 16, c + 24, c + 32, c + 40, c + 48, c + 56
  x = __builtin_shufflevector(x, x, COLUMN(0), COLUMN(1), COLUMN(2), COLUMN(3), COLUMN(4),
                              COLUMN(5), COLUMN(6), COLUMN(7));
#undef COLUMN
  memcpy(&matrix, &x, sizeof x);
}

// Lane 8m + r holds the address of row r of matrix m.
template <int kCount, bool kTransposed, bool kStores> void move_matrices(const Issue& x) {
  constexpr int kAddress = kStores ? 0 : kCount, kFirst = kStores ? kAddressWords : 0;
  count_conflicts(x, kAddress, 16, low_bits(8 * kCount));
  Row matrices[kCount];
  for (int m = 0; m < kCount; ++m) {
    if (kStores) matrices[m] = x.row(kFirst + m);
    if (kStores && kTransposed) transpose(matrices[m]);
    for (int r = 0; r < 8; ++r) {
      launch.thread = x.warp.index * kLanes + 8 * m + r;
      const u64 address = x.address(kAddress, 8 * m + r);
      u32* row = matrices[m].lane + 4 * r;
      if (kStores) memcpy(reach<Space::shared>(address, 16, writing(), row), row, 16);
      else memcpy(row, reach<Space::shared>(address, 16, reading()), 16);
    }
  }
  for (int m = 0; m < kCount && !kStores; ++m) {
    if (kTransposed) transpose(matrices[m]);
    x.row(m) = matrices[m];
  }
}

template <class T> INLINE f32 element(const void* elements, int index) {
  return decode<T>(static_cast<const T*>(elements)[index].bits);
}

// The left operand's registers hold its upper and lower 8 rows in turn, from left to right.
template <class T, int K> INLINE void read_left(const Issue& x, int first, f32 (&a)[16][K]) {
  constexpr int kWidth = 16 / sizeof(T);
  for (int i = 0; i < 2 * K / kWidth; ++i) {
    const int top = i % 2 * 8, left = i / 2 * kWidth;
    for (int r = 0; r < 8; ++r) {
      for (int c = 0; c < kWidth; ++c)
        a[top + r][left + c] = element<T>(&x.row(first + i), r * kWidth + c);
    }
  }
}

// Adds a times b to the 16 by 8 sums in four registers, and puts them in four others. Those hold
// the even and the odd columns of the upper rows, and then of the lower rows.
template <int K>
INLINE void multiply_add(const Issue& x, int to, int from, const f32 (&a)[16][K],
                         const Floats (&b)[K]) {
  using Four = f32 __attribute__((ext_vector_type(4)));
  Four sums[4][8];
  for (int i = 0; i < 4; ++i) memcpy(sums[i], &x.row(from + i), sizeof(Row));
  for (int half = 0; half < 2; ++half) {
#pragma clang fp contract(fast)
    Floats rows[8] = {};
    for (int k = 0; k < K; ++k) {
      for (int r = 0; r < 8; ++r) rows[r] += a[8 * half + r][k] * b[k];
    }
    for (int r = 0; r < 8; ++r) {
      sums[2 * half][r] += rows[r].even;
      sums[2 * half + 1][r] += rows[r].odd;
    }
  }
  for (int i = 0; i < 4; ++i) memcpy(&x.row(to + i), sums[i], sizeof(Row));
  ++launch.counts.products;
}

// m16n8kK with float32 sums. A register of the right operand holds 8 columns, each as a row.
template <class T, int K> void mma(const Issue& x) {
  constexpr int kWidth = 16 / sizeof(T), kRight = 4 + 2 * K / kWidth;
  alignas(32) f32 a[16][K];
  Floats b[K];
  read_left<T>(x, 4, a);
  for (int i = 0; i < K / kWidth; ++i) {
    Row columns = x.row(kRight + i);
    if (kWidth == 8) transpose(columns);
    f32* rows = reinterpret_cast<f32*>(b + i * kWidth);
    for (int j = 0; j < 8 * kWidth; ++j) {
      rows[j] = element<T>(&columns, kWidth == 8 ? j : j % 8 * kWidth + j / 8);
    }
  }
  multiply_add(x, 0, kRight + K / kWidth, a, b);
}
