// What the parts of the runtime share.
#pragma once
#include "emulator.h"

#define EMULATOR_EXPORT extern "C" __attribute__((visibility("default")))

namespace emulator {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = (128 << 10) + 320;  // The odd size spreads stacks over the cache.
constexpr size_t kMaxSharedBytes = 99 << 10;
constexpr int kPoison = 0xFF;  // NaN in every float format, and -1 as an integer.

// threads.cc
extern int current_thread;  // -1 outside a kernel.
extern char* current_stack;
// Waits for the warp's other lanes, then has `operation` run once on all of their operands.
using WarpOperation = void (*)(void* const* operands);
void Collective(WarpOperation operation, void* operands, int line = 0);

// memory.cc
enum class Access { kRead, kWrite, kBeginCopy, kEndCopy };
void Check(const void* address, size_t bytes, Access access);
char* SharedAddress(uint32_t offset);
void BeginBlock(size_t dynamic_shared_bytes);
void OrderBlock();
void OrderWarp(int warp);

// instructions.cc
void ForgetCopies(int threads);

}  // namespace emulator
