// The sanitizers' runtime. The compiler's thread and undefined-behaviour instrumentation calls
// into this file, which knows what theirs cannot: the elements of each tensor, the shared memory
// of each block, and which accesses CUDA's barriers order.
#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "internal.h"

namespace emulator {
namespace {

// Who touched a cell: a thread's index, or kWholeWarp + a warp's, or kSeveralWarps.
constexpr int kWholeWarp = kMaxThreads, kSeveralWarps = 2 * kMaxThreads;
struct Touch {
  uint32_t time;  // 0 is never.
  uint16_t who;
} __attribute__((packed));
struct Cell {
  Touch write, read;
  bool exists, awaited;
};
struct Tensor {
  const char* begin;
  size_t span, item_bytes;  // The span, in elements, takes in the gaps of a view.
  bool dense;
  Cell* cells;
  int argument;
};
struct StaticArray {
  int line;
  char* begin;
};

constexpr size_t kRedZone = 1024, kArenaBytes = 256 << 10;
constexpr size_t kSharedCellBytes = 2;  // The smallest type that shared memory holds.
alignas(1024) char arena[kArenaBytes];
Cell shared_cells[kArenaBytes / kSharedCellBytes];
size_t arena_used, shared_bytes;
char* dynamic_shared;
std::vector<StaticArray> static_arrays;
std::vector<Tensor> tensors;
uint32_t now, block_began, block_ordered, warp_ordered[kMaxThreads / kWarp];

int WarpOf(int who) { return who < kWholeWarp ? who / kWarp : who - kWholeWarp; }

// Whether every schedule puts `touch` before what the current thread does now.
inline bool Precedes(Touch touch) {
  if (touch.time < block_began) return !touch.time;
  if (touch.time < block_ordered || touch.who == current_thread) return true;
  const int warp = current_thread / kWarp;
  return WarpOf(touch.who) == warp && touch.time < warp_ordered[warp];
}

[[noreturn]] void Race(const char* space, const char* action, const char* earlier, Touch touch) {
  const char* other = touch.time < block_began ? "block" : "thread";
  Fail("race in %s memory: a %s of what another %s %s, with no barrier between", space, action,
       other, earlier);
}

inline void Record(Cell& cell, Access access, const char* space) {
  const Touch mine{now, uint16_t(current_thread)};
  if (cell.awaited && access != Access::kEndCopy) {
    Fail("race in shared memory: an access to what a cp.async has yet to deliver");
  }
  if (access == Access::kRead) {
    if (!Precedes(cell.write)) Race(space, "read", "wrote", cell.write);
    if (Precedes(cell.read)) {
      cell.read = mine;
    } else if (cell.read.time >= block_began) {
      const int warp = current_thread / kWarp;
      cell.read = {now, uint16_t(WarpOf(cell.read.who) == warp ? kWholeWarp + warp : kSeveralWarps)};
    }
    return;
  }
  if (!Precedes(cell.write)) Race(space, "write", "wrote", cell.write);
  if (!Precedes(cell.read)) Race(space, "write", "read", cell.read);
  cell.write = mine;
  cell.awaited = access == Access::kBeginCopy;
}

void CheckShared(size_t offset, size_t bytes, Access access) {
  for (size_t at = offset; at < offset + bytes; at += kSharedCellBytes) {
    Cell& cell = shared_cells[at / kSharedCellBytes];
    if (at >= arena_used || !cell.exists) Fail("out of bounds in shared memory");
    Record(cell, access, "shared");
  }
}

// Returns the bytes from `address` to the end of the tensor element there.
size_t CheckElement(const char* address, Access access) {
  for (const Tensor& tensor : tensors) {
    const size_t offset = uintptr_t(address) - uintptr_t(tensor.begin);
    if (offset >= tensor.span * tensor.item_bytes) continue;
    Cell& cell = tensor.cells[offset >> __builtin_ctzl(tensor.item_bytes)];
    if (!tensor.dense && !cell.exists) continue;
    Record(cell, access, "global");
    return tensor.item_bytes - (offset & (tensor.item_bytes - 1));
  }
  int nearest = -1;
  ptrdiff_t offset = PTRDIFF_MAX;
  for (const Tensor& tensor : tensors) {
    const ptrdiff_t from_start = (address - tensor.begin) / ptrdiff_t(tensor.item_bytes);
    if (__builtin_labs(from_start) < __builtin_labs(offset)) {
      nearest = tensor.argument, offset = from_start;
    }
  }
  Fail("out of bounds: a %s of no tensor's element, at offset %td from argument %d",
       access == Access::kRead ? "read" : "write", offset, nearest);
}

char* AllocateShared(size_t bytes) {
  char* array = arena + arena_used;
  shared_bytes += bytes;
  if (shared_bytes > kMaxSharedBytes) Fail("too much shared memory");
  std::memset(array, kPoison, bytes);
  for (size_t at = 0; at < bytes; at += kSharedCellBytes) {
    shared_cells[(arena_used + at) / kSharedCellBytes].exists = true;
  }
  arena_used += (bytes + 2 * kRedZone - 1) / kRedZone * kRedZone;
  return array;
}

void MarkElements(Cell* cell, int rank, const int64_t* shape, const int64_t* strides) {
  if (!rank) {
    cell->exists = true;
    return;
  }
  for (int64_t i = 0; i < (*strides ? *shape : 1); ++i) {
    MarkElements(cell + i * *strides, rank - 1, shape + 1, strides + 1);
  }
}

inline void Instrumented(const void* address, size_t bytes, size_t alignment, Access access) {
  if (current_thread < 0 || uintptr_t(address) - uintptr_t(current_stack) < kStackBytes) return;
  if (uintptr_t(address) & (alignment - 1)) Fail("misaligned access of %zu bytes", bytes);
  Check(address, bytes, access);
}

}  // namespace

void Check(const void* address, size_t bytes, Access access) {
  const size_t offset = uintptr_t(address) - uintptr_t(arena);
  if (offset < kArenaBytes) return CheckShared(offset, bytes, access);
  for (size_t done = 0; done < bytes;) {
    done += CheckElement(static_cast<const char*>(address) + done, access);
  }
}

void BeginBlock(size_t dynamic_bytes) {
  std::memset(static_cast<void*>(shared_cells), 0, arena_used / kSharedCellBytes * sizeof(Cell));
  static_arrays.clear();
  arena_used = kRedZone, shared_bytes = 0;
  dynamic_shared = AllocateShared(dynamic_bytes);
  block_began = ++now;
}
void OrderBlock() { block_ordered = ++now; }
void OrderWarp(int warp) { warp_ordered[warp] = ++now; }

void* DynamicShared() { return dynamic_shared; }
void* StaticShared(int line, size_t bytes) {
  for (const StaticArray& array : static_arrays) {
    if (array.line == line) return array.begin;
  }
  static_arrays.push_back({line, AllocateShared(bytes)});
  return static_arrays.back().begin;
}
uint32_t SharedOffset(const void* pointer) { return static_cast<const char*>(pointer) - arena; }
char* SharedAddress(uint32_t offset) {
  if (offset >= arena_used) Fail("out of bounds in shared memory");
  return arena + offset;
}

// Declares a non-empty tensor of the next launch. Only pages that are touched take memory.
EMULATOR_EXPORT bool emulator_add_tensor(int argument, const char* data, size_t item_bytes,
                                         int rank, const int64_t* shape, const int64_t* strides,
                                         bool dense) {
  size_t span = 1;
  for (int axis = 0; axis < rank; ++axis) span += (shape[axis] - 1) * strides[axis];
  void* cells = mmap(nullptr, span * sizeof(Cell), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (cells == MAP_FAILED) return false;
  tensors.push_back({data, span, item_bytes, dense, static_cast<Cell*>(cells), argument});
  if (!dense) MarkElements(tensors.back().cells, rank, shape, strides);
  return true;
}

EMULATOR_EXPORT void emulator_forget_tensors() {
  for (const Tensor& tensor : tensors) munmap(tensor.cells, tensor.span * sizeof(Cell));
  tensors.clear();
}

#define EMULATOR_ACCESSES(name, access)                                                     \
  EMULATOR_EXPORT void __tsan_##name##1(void* at) { Instrumented(at, 1, 1, access); }       \
  EMULATOR_EXPORT void __tsan_##name##2(void* at) { Instrumented(at, 2, 2, access); }       \
  EMULATOR_EXPORT void __tsan_##name##4(void* at) { Instrumented(at, 4, 4, access); }       \
  EMULATOR_EXPORT void __tsan_##name##8(void* at) { Instrumented(at, 8, 8, access); }       \
  EMULATOR_EXPORT void __tsan_##name##16(void* at) { Instrumented(at, 16, 16, access); }    \
  EMULATOR_EXPORT void __tsan_##name##_range(void* at, size_t bytes) {                      \
    Instrumented(at, bytes, 1, access);                                                     \
  }
EMULATOR_ACCESSES(read, Access::kRead)
EMULATOR_ACCESSES(write, Access::kWrite)
EMULATOR_EXPORT void __tsan_init() {}

struct SourceLocation {
  const char* file;
  uint32_t line;
};
#define EMULATOR_UNDEFINED(name, message)                                           \
  EMULATOR_EXPORT void __ubsan_handle_##name##_abort(const SourceLocation* where) { \
    Fail(message " at %s:%u", where->file, where->line);                            \
  }
EMULATOR_UNDEFINED(add_overflow, "integer overflow")
EMULATOR_UNDEFINED(sub_overflow, "integer overflow")
EMULATOR_UNDEFINED(mul_overflow, "integer overflow")
EMULATOR_UNDEFINED(negate_overflow, "integer overflow")
EMULATOR_UNDEFINED(divrem_overflow, "integer division by zero")
EMULATOR_UNDEFINED(shift_out_of_bounds, "shift out of range")
EMULATOR_UNDEFINED(out_of_bounds, "out of bounds in a register array")

}  // namespace emulator
