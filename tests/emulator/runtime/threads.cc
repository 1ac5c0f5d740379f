// Runs a grid. Each CUDA thread is a fiber, and a warp runs alone until its next block barrier:
// a legal schedule, and an unkind one to a kernel that lacks a barrier.
#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "fiber.h"
#include "internal.h"

namespace emulator {

int current_device;
int current_thread = -1;
char* current_stack;

namespace {

enum class State { kInWarpOperation, kAtBarrier, kDone };
struct Thread {
  void* stack_pointer;
  State state;
  int line;
  WarpOperation operation;
  void* operands;
  bool Beside(const Thread& other) const {
    return state == other.state && line == other.line && operation == other.operation;
  }
};

alignas(64) char stacks[kMaxThreads][kStackBytes];
Thread threads[kMaxThreads];
void* scheduler;
Launch launch;
int launch_device;
unsigned block_index;
char failure[512];
int schedule;
uint64_t random_state;

void Yield(State state, int line, WarpOperation operation = nullptr, void* operands = nullptr) {
  Thread& self = threads[current_thread];
  self = {nullptr, state, line, operation, operands};
  emulator_switch(&self.stack_pointer, scheduler);
}

bool Reject(const char* message) {
  std::snprintf(failure, sizeof failure, "%s", message);
  return false;
}

// Schedule 0 is ascending and 1 descending. Any other number seeds a new shuffle each time.
std::vector<unsigned> Order(size_t count) {
  std::vector<unsigned> order(count);
  for (size_t i = 0; i < count; ++i) order[i] = schedule == 1 ? count - 1 - i : i;
  for (size_t i = count; schedule > 1 && i > 1; --i) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    std::swap(order[i - 1], order[(random_state >> 33) % i]);
  }
  return order;
}

// Runs one warp until it reaches a block barrier or finishes.
bool RunWarp(int warp) {
  Thread* lanes = &threads[kWarp * warp];
  const std::vector<unsigned> order = Order(kWarp);
  void* operands[kWarp];
  for (;;) {
    for (unsigned lane : order) {
      current_thread = kWarp * warp + lane;
      current_stack = stacks[current_thread];
      emulator_switch(&scheduler, lanes[lane].stack_pointer);
      current_thread = -1;
      if (*failure) return false;
      operands[lane] = lanes[lane].operands;
    }
    for (int lane = 1; lane < kWarp; ++lane) {
      if (!lanes[lane].Beside(*lanes)) {
        return Reject("divergent warp: its lanes reached different barriers or warp operations");
      }
    }
    if (lanes->state != State::kInWarpOperation) return true;
    lanes->operation(operands);
  }
}

bool RunBlock() {
  BeginBlock(launch.shared_bytes);
  ForgetCopies(launch.threads);
  for (size_t t = 0; t < launch.threads; ++t) {
    threads[t].stack_pointer = NewFiber(stacks[t] + kStackBytes, [] {
      launch.run(launch.closure);
      Yield(State::kDone, 0);
    });
  }
  do {
    for (unsigned warp : Order(launch.threads / kWarp)) {
      if (!RunWarp(warp)) return false;
    }
    for (size_t t = kWarp; t < launch.threads; t += kWarp) {
      if (!threads[t].Beside(*threads)) {
        return Reject("divergent barrier: not all warps of the block reached the same one");
      }
    }
    OrderBlock();
  } while (threads->state == State::kAtBarrier);
  return true;
}

void RequireFullMask(unsigned mask) {
  if (mask != ~0u) Fail("only operations of a whole warp are emulated");
}

}  // namespace

bool Run(const Launch& request) {
  launch = request, launch_device = current_device;
  *failure = 0;
  if (launch.blocks > 0x7FFFFFFF || launch.threads > kMaxThreads) return Reject("oversized launch");
  if (launch.threads % kWarp) return Reject("only whole warps are emulated");
  if (launch.shared_bytes > std::min(launch.shared_limit, kMaxSharedBytes)) {
    return Reject("too much dynamic shared memory");
  }
  for (unsigned block : Order(launch.blocks)) {
    block_index = block;
    if (!RunBlock()) return false;
  }
  return true;
}

const char* Failure() { return failure; }
unsigned ThreadIndex() { return current_thread; }
unsigned BlockIndex() { return block_index; }

void Fail(const char* format, ...) {
  char message[400];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  std::snprintf(failure, sizeof failure, "%s (block %u, thread %d)", message, block_index,
                current_thread);
  if (current_thread >= 0) Yield(State::kDone, 0);  // The scheduler never resumes this thread.
  std::fprintf(stderr, "%s\n", failure);
  std::abort();
}

void Collective(WarpOperation operation, void* operands, int line) {
  Yield(State::kInWarpOperation, line, operation, operands);
}

void Barrier(int line) { Yield(State::kAtBarrier, line); }

void WarpBarrier(int line) {
  int warp = current_thread / kWarp;
  Collective([](void* const* all) { OrderWarp(*static_cast<int*>(*all)); }, &warp, line);
}

uint64_t Shuffle(int line, unsigned mask, uint64_t bits, int source) {
  RequireFullMask(mask);
  struct Lane {
    uint64_t in, out;
    int source;
  } mine{bits, 0, source & (kWarp - 1)};
  auto exchange = [](void* const* all) {
    auto lane = [&](int l) { return static_cast<Lane*>(all[l]); };
    for (int l = 0; l < kWarp; ++l) lane(l)->out = lane(lane(l)->source)->in;
  };
  Collective(exchange, &mine, line);
  return mine.out;
}

uint32_t Ballot(int line, unsigned mask, bool condition) {
  RequireFullMask(mask);
  uint32_t mine = condition;
  auto vote = [](void* const* all) {
    uint32_t votes = 0;
    for (int l = 0; l < kWarp; ++l) votes |= *static_cast<uint32_t*>(all[l]) << l;
    for (int l = 0; l < kWarp; ++l) *static_cast<uint32_t*>(all[l]) = votes;
  };
  Collective(vote, &mine, line);
  return mine;
}

int Extreme(int line, unsigned mask, int value, bool greatest) {
  RequireFullMask(mask);
  int mine = greatest ? value : ~value;  // The complement reverses the order.
  auto reduce = [](void* const* all) {
    int best = *static_cast<int*>(*all);
    for (int l = 1; l < kWarp; ++l) best = std::max(best, *static_cast<int*>(all[l]));
    for (int l = 0; l < kWarp; ++l) *static_cast<int*>(all[l]) = best;
  };
  Collective(reduce, &mine, line);
  return greatest ? mine : ~mine;
}

EMULATOR_EXPORT void emulator_set_schedule(int number) { random_state = schedule = number; }
EMULATOR_EXPORT void* emulator_last_stream() { return launch.stream; }
EMULATOR_EXPORT int emulator_last_device() { return launch_device; }
EMULATOR_EXPORT int emulator_current_device() { return current_device; }

}  // namespace emulator
