// The state of a launch, and an instruction's view of it. engine.py mirrors the first structures.
#pragma once
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "numbers.h"

constexpr int kLanes = 32, kMaxWarps = 32, kMaxThreads = kLanes * kMaxWarps;
using Mask = u32;  // A bit for each lane.
constexpr Mask kAllLanes = ~0u;
using Stamp = u64;  // Who touched a cell of memory, and when: see races.h.

// Global memory that a kernel may touch: a tensor, or several that overlap.
struct Region {
  u64 begin, bytes;
  struct Cell {
    Stamp write, read;
  }* cells;
  const u8* exists;  // For each cell, whether it is an element. Null if all are.
  s32 cell_shift, argument;
};

struct Counts {
  u64 instructions, products, bytes_read, bytes_written;
  u64 shared_passes, conflict_passes;  // A bank conflict makes an access take more passes.
};

struct Launch {
  const u32* code;
  const u32* constants;      // Pairs of a row and its value.
  const u32* shared_arrays;  // Pairs of a first address and a size.
  const char* parameters;
  const Region* regions;
  u32 constant_count, shared_array_count, parameter_bytes, region_count;
  u32 rows, local_bytes, shared_cell_shift, dynamic_shared_bytes;
  u32 grid[3], block[3];
  u32 schedule, count_conflicts;
  u64 instruction_limit;  // For one block.
  // The results.
  Stamp began;
  Counts counts;
  u32 block_index[3];
  s32 thread, statement;  // Where it failed.
  char failure[256];
};

// One register of every lane. A 64-bit register is two rows, the low halves first.
struct alignas(64) Row {
  u32 lane[kLanes];
};

// The rows that every kernel starts with, as assembler.py names them.
enum FixedRow {
  kZero,
  kThreadIndex,
  kBlockSize = kThreadIndex + 3,
  kBlockIndex = kBlockSize + 3,
  kGridSize = kBlockIndex + 3,
  kLaneIndex = kGridSize + 3,
  kWarpIndex,
  kLowerLanes,
  kDynamicSharedBytes,
  kCarry,
};

// An array that grows. There is no C++ library here: zig would take a minute to build its own.
template <class T> struct List {
  T* items;
  size_t size, capacity;
  void resize(size_t count) {
    if (count > capacity) {
      capacity = 2 * count;
      T* larger = static_cast<T*>(aligned_alloc(64, (capacity * sizeof(T) + 63) / 64 * 64));
      if (size) memcpy(larger, items, size * sizeof(T));
      free(items);
      items = larger;
    }
    size = count;
  }
  void add(const T& item) {
    resize(size + 1);
    items[size - 1] = item;
  }
  template <class Test> void remove_if(Test test) {
    size_t kept = 0;
    for (const T& item : *this)
      if (!test(item)) items[kept++] = item;
    size = kept;
  }
  T* begin() { return items; }
  T* end() { return items + size; }
};

// Lanes that are at the same instruction.
struct Path {
  const u32* at;
  Mask lanes;
  bool waiting;  // For other lanes to arrive.
};

struct Warp {
  int index;
  Mask launched, alive;
  bool at_barrier;
  List<Row> rows;
  List<Path> paths;
  List<char> local;  // Each lane's local memory, one after the other.
};

static Launch launch;
static Warp warps[kMaxWarps];
static int warp_count;
static jmp_buf on_failure;

[[noreturn]] __attribute__((format(printf, 1, 2), cold)) static void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(launch.failure, sizeof launch.failure, format, arguments);
  va_end(arguments);
  longjmp(on_failure, 1);
}

// The words of an instruction. An operand is a row; an address is two rows and an offset.
struct Instruction {
  u32 form, guard, statement, operand_count;  // The guard is 2 * its row, + 1 if negated.
  u32 operands[];
};
constexpr int kAddressWords = 3;

// An instruction, as the active lanes of one warp execute it.
struct Issue {
  Warp& warp;
  Row* rows;
  const u32* operands;
  u32 operand_count;
  Mask active;

  INLINE Row& row(int operand) const { return rows[operands[operand]]; }

  template <class T> INLINE auto get(int operand, int lane) const {
    if constexpr (kSame<T, void>) return 0;
    else {
      const Row* at = &row(operand);
      const u64 high = sizeof(T) == 8 ? u64(at[1].lane[lane]) << 32 : 0;
      return decode<T>(high | at->lane[lane]);
    }
  }

  // An operand that is the same in every lane.
  template <class T = u32> INLINE auto uniform(int operand) const {
    return get<T>(operand, __builtin_ctz(active));
  }

  INLINE u64 address(int operand, int lane) const {
    const u64 base = u64(row(operand + 1).lane[lane]) << 32 | row(operand).lane[lane];
    return base + s32(operands[operand + 2]);
  }

  template <class T> INLINE void set(int operand, int lane, u64 bits) const {
    Row* at = &row(operand);
    at->lane[lane] = bits;
    if (sizeof(T) == 8) at[1].lane[lane] = bits >> 32;
  }

  INLINE void write(Row& to, const Row& values) const {
    if (active == kAllLanes) return void(to = values);
    for (int l = 0; l < kLanes; ++l) to.lane[l] = active >> l & 1 ? values.lane[l] : to.lane[l];
  }

  // Computes every lane, which the compiler vectorises, and keeps the active ones.
  template <class T, class Value> INLINE void set_all(int operand, Value value) const {
    Row low, high;
    for (int lane = 0; lane < kLanes; ++lane) {
      const u64 bits = encode<T>(value(lane));
      low.lane[lane] = bits;
      high.lane[lane] = bits >> 32;
    }
    write(row(operand), low);
    if (sizeof(T) == 8) write((&row(operand))[1], high);
  }

  // Visits the active lanes one by one, so that a failure can name its thread.
  template <class Visit> INLINE void each(Visit visit) const {
    for (Mask left = active; left; left &= left - 1) {
      const int lane = __builtin_ctz(left);
      launch.thread = warp.index * kLanes + lane;
      [[clang::always_inline]] visit(lane);
    }
  }
};

INLINE Mask true_lanes(const Row& predicate) {
  Mask mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= (predicate.lane[lane] & 1) << lane;
  return mask;
}
