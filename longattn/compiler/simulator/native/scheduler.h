// Runs a grid, a block at a time. A warp runs alone until it must wait for another: a legal
// schedule, and an unkind one. engine.py adds the table of the forms that its kernels use.
#pragma once
#include "hopper.h"
#include "lanes.h"

enum class Flow {
  plain,
  branch,
  exit,
  poll,      // Other warps get a turn after it.
  converge,  // Waits for as many lanes as can come.
  members,   // Waits for the lanes that its last operand names.
  warp,      // Waits for all 32 lanes.
  barrier,   // Waits for all the lanes that were launched.
};

struct Form {
  void (*execute)(const Issue&);
  Flow flow;
};
extern const Form forms[];

static u64 block_limit;  // The count of instructions at which the current block is given up.

INLINE const Instruction& instruction_at(const u32* at) {
  return *reinterpret_cast<const Instruction*>(at);
}

static void add_path(Warp& warp, const u32* at, Mask lanes, bool waiting = false) {
  if (!lanes) return;
  for (Path& path : warp.paths) {
    if (path.at == at) return void(path = {at, path.lanes | lanes, waiting});
  }
  warp.paths.add({at, lanes, waiting});
}

// Lanes that are behind go first, so that they catch up with the others and join them.
static Path take_path(Warp& warp) {
  auto rank = [](const Path& path) {
    if (!path.waiting) return 0;
    return forms[instruction_at(path.at).form].flow == Flow::converge ? 1 : 2;
  };
  Path* best = warp.paths.begin();
  for (Path& path : warp.paths) {
    if (rank(path) == rank(*best) ? path.at < best->at : rank(path) < rank(*best)) best = &path;
  }
  if (rank(*best) == 2) {
    launch.statement = instruction_at(best->at).statement;
    launch.thread = warp.index * kLanes + __builtin_ctz(best->lanes);
    fail("divergent warp: some of its lanes wait here for others that never come");
  }
  const Path taken = *best;
  *best = warp.paths.items[--warp.paths.size];
  return taken;
}

static Mask lanes_needed(Flow flow, const Issue& x, bool has_waited) {
  if (flow == Flow::poll) return 0;
  if (flow == Flow::warp) return kAllLanes;
  if (flow == Flow::barrier) return x.warp.launched;
  if (flow == Flow::converge) return has_waited ? 0 : x.warp.alive;
  Mask members = 0;
  for (int l = 0; l < kLanes; ++l)
    members |= x.active >> l & 1 ? x.get<u32>(x.operand_count - 1, l) : 0;
  return members & x.warp.alive;
}

// Runs some lanes until they part, meet others or wait. Returns whether the warp may go on.
static bool follow(Warp& warp, const Path path) {
  const u32* others = nullptr;  // The next place where other lanes are.
  for (const Path& other : warp.paths) {
    if (other.at > path.at && (!others || other.at < others)) others = other.at;
  }
  Issue x{warp, warp.rows.items, nullptr, 0, 0};
  for (const u32 *at = path.at, *next; at != others; at = next) {
    const Instruction& instruction = instruction_at(at);
    const auto [execute, flow] = forms[instruction.form];
    x.operands = instruction.operands;
    x.operand_count = instruction.operand_count;
    next = x.operands + x.operand_count;
    x.active = path.lanes;
    if (const u32 guard = instruction.guard) {
      const Mask holds = true_lanes(x.rows[guard / 2]);
      x.active &= guard & 1 ? ~holds : holds;
    }
    launch.statement = instruction.statement;
    ++launch.counts.instructions;
    if (!x.active) continue;
    if (flow == Flow::plain) {
      execute(x);
      continue;
    }
    launch.thread = warp.index * kLanes + __builtin_ctz(x.active);
    const Mask skipping = path.lanes & ~x.active;
    if (flow == Flow::branch) {
      if (launch.counts.instructions > block_limit) fail("the block does not end");
      add_path(warp, launch.code + x.operands[0], x.active);
    } else if (flow == Flow::exit) {
      warp.alive &= ~x.active;
      for (Path& other : warp.paths) other.waiting = false;
    } else if (lanes_needed(flow, x, path.waiting && at == path.at) & ~x.active) {
      --launch.counts.instructions;
      add_path(warp, at, x.active, true);
    } else {
      execute(x);
      if (flow != Flow::poll && !warp.at_barrier) continue;
      add_path(warp, next, path.lanes);
      return false;
    }
    add_path(warp, next, skipping);
    return true;
  }
  add_path(warp, others, path.lanes);
  return true;
}

static u64 common_divisor(u64 a, u64 b) { return b ? common_divisor(b, a % b) : a; }

// Schedule 0 is ascending and 1 descending. Any other number seeds a new order each time.
struct Order {
  static inline u64 random;
  u64 count, step = 1, first = 0;

  Order(u64 count) : count(count) {
    if (launch.schedule == 1) first = step = count - 1;
    if (launch.schedule < 2) return;
    auto draw = [&] { return ((random = random * 6364136223846793005u + 1) >> 20) % count; };
    first = draw();
    do step = draw();
    while (common_divisor(count, step) != 1);
  }
  u64 operator[](u64 i) const { return (first + (unsigned __int128)i * step) % count; }
};

static void fill(Row& row, u32 value) {
  for (u32& lane : row.lane) lane = value;
}

static void begin_block() {
  settled = block_began = tick();
  block_limit = launch.counts.instructions + launch.instruction_limit;
  for (u32 i = 0; i < launch.shared_array_count; ++i) {
    memset(shared + launch.shared_arrays[2 * i], 0xFF, launch.shared_arrays[2 * i + 1]);
  }
  for (Barrier& barrier : barriers) barrier.reset();
  mbarriers.size = failed_polls = 0;
  for (int thread = 0; thread < warp_count * kLanes; ++thread) {
    copies[thread].pieces.size = box_stores[thread].pieces.size = 0;
  }
  for (Warp* warp = warps; warp < warps + warp_count; ++warp) {
    for (int i = 0; i < 3; ++i) fill(warp->rows.items[kBlockIndex + i], launch.block_index[i]);
    if (warp->local.size) memset(warp->local.items, 0xFF, warp->local.size);
    warp->alive = warp->launched;
    warp->at_barrier = false;
    warp->paths.size = products[warp->index].pieces.size = product_trails[warp->index] = 0;
    clocks[warp->index].of[warp->index] = now;
    add_path(*warp, launch.code, warp->launched);
  }
}

static void run_block() {
  begin_block();
  for (bool moved = true; moved;) {
    moved = false;
    const Order order(warp_count);
    for (int i = 0; i < warp_count; ++i) {
      Warp& warp = warps[order[i]];
      if (warp.at_barrier || !warp.paths.size) continue;
      while (follow(warp, take_path(warp)) && warp.paths.size) continue;
      moved = true;
    }
  }
  for (const Barrier& barrier : barriers) {
    if (!barrier.waiters.size) continue;
    launch.statement = instruction_at(barrier.first_arrival - sizeof(Instruction) / 4).statement;
    launch.thread = barrier.waiters.items->warp * kLanes;
    fail("divergent barrier: some warps wait here for others that never come");
  }
  for (int warp = 0; warp < warp_count; ++warp) {
    if (product_trails[warp] == product_trails[warp & ~3]) continue;
    launch.thread = warp * kLanes;
    fail("divergent warpgroup: its warps have not all made the same wgmma products");
  }
}

static void prepare_warp(Warp& warp, u32 threads) {
  warp.index = &warp - warps;
  warp.launched = low_bits(least<u32>(threads - warp.index * kLanes, kLanes));
  warp.rows.size = warp.local.size = 0;
  warp.rows.resize(launch.rows);
  warp.local.resize(kLanes * launch.local_bytes);
  Row* rows = warp.rows.items;
  for (u32 i = 0; i < launch.constant_count; ++i) {
    fill(rows[launch.constants[2 * i]], launch.constants[2 * i + 1]);
  }
  fill(rows[kZero], 0);
  fill(rows[kWarpIndex], warp.index);
  fill(rows[kDynamicSharedBytes], launch.dynamic_shared_bytes);
  for (int lane = 0; lane < kLanes; ++lane) {
    rows[kLaneIndex].lane[lane] = lane;
    rows[kLowerLanes].lane[lane] = low_bits(lane);
    for (u32 i = 0, rest = warp.index * kLanes + lane; i < 3; rest /= launch.block[i++]) {
      rows[kThreadIndex + i].lane[lane] = rest % launch.block[i];
      rows[kBlockSize + i].lane[lane] = launch.block[i];
      rows[kGridSize + i].lane[lane] = launch.grid[i];
    }
  }
}

static void run_grid() {
  launch.began = tick();
  last_region = nullptr;
  Order::random = launch.schedule;
  memset(array_ends, 0, sizeof array_ends);
  for (u32 i = 0; i < launch.shared_array_count; ++i) {
    const u32 first = launch.shared_arrays[2 * i], end = first + launch.shared_arrays[2 * i + 1];
    if (end > kSharedSpan) fail("the simulator has no room for this many arrays of shared memory");
    for (u32 at = first; at < end; at += kSharedPage) array_ends[at / kSharedPage] = end;
  }
  const u32 threads = launch.block[0] * launch.block[1] * launch.block[2];
  warp_count = (threads + kLanes - 1) / kLanes;
  for (int warp = 0; warp < warp_count; ++warp) prepare_warp(warps[warp], threads);
  const Order order(u64(launch.grid[0]) * launch.grid[1] * launch.grid[2]);
  for (u64 turn = 0; turn < order.count; ++turn) {
    for (u64 i = 0, rest = order[turn]; i < 3; rest /= launch.grid[i++]) {
      launch.block_index[i] = rest % launch.grid[i];
    }
    run_block();
  }
}

extern "C" __attribute__((visibility("default"))) void simulate(Launch* request) {
  launch = *request;
  if (!setjmp(on_failure)) run_grid();
  *request = launch;
}
