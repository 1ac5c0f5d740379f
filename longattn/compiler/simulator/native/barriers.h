// The barriers of a warp and of a block, and mbarriers, which live in shared memory.
#pragma once
#include "memory.h"

// A barrier of some lanes counts as one of the whole warp.
static void warp_barrier(const Issue& x) { clocks[x.warp.index].of[x.warp.index] = tick(); }

enum class Reduction { none, popc, all, any };

struct Barrier {
  struct Waiter {
    int warp;
    Row* result;
    Reduction reduction;
  };
  List<Waiter> waiters;
  const u32* first_arrival;
  u32 arrived_warps, votes, voters;
  Clock clock;

  void reset() { waiters.size = arrived_warps = votes = voters = 0; }
};
constexpr u32 kBarriers = 16;
static Barrier barriers[kBarriers];

static void open_barrier(Barrier& barrier) {
  if (int(barrier.waiters.size) == warp_count) barrier.clock.of[kSeveralWarps] = settled = now;
  for (const auto& [warp, result, reduction] : barrier.waiters) {
    clocks[warp].learn(barrier.clock);
    warps[warp].at_barrier = false;
    if (reduction == Reduction::none) continue;
    for (u32& lane : result->lane) {
      lane = reduction == Reduction::popc  ? barrier.votes
             : reduction == Reduction::all ? barrier.votes == barrier.voters
                                           : barrier.votes > 0;
    }
  }
  barrier.reset();
}

// Operands: the barrier and perhaps a count of threads, between a reduction's result and predicate.
// An aligned barrier of the whole block must be the same instruction in every warp.
static void block_barrier(const Issue& x, bool aligned, bool waits, Reduction reduction) {
  const bool reduces = reduction != Reduction::none, counted = x.operand_count > 1u + 2 * reduces;
  if (x.uniform(reduces) >= kBarriers) fail("a block has only %u barriers", kBarriers);
  Barrier& barrier = barriers[x.uniform(reduces)];
  if (!barrier.arrived_warps++) barrier.first_arrival = x.operands;
  if (aligned && !counted && barrier.first_arrival != x.operands) {
    fail("divergent barrier: the warps of the block reached different ones");
  }
  if (reduces) {
    barrier.votes += __builtin_popcount(true_lanes(x.row(x.operand_count - 1)) & x.active);
    barrier.voters += __builtin_popcount(x.active);
  }
  release(x.warp.index, barrier.clock);
  x.warp.at_barrier = waits;
  if (waits) barrier.waiters.add({x.warp.index, &x.row(0), reduction});
  const u32 expected = counted ? x.uniform(reduces + 1) / kLanes : warp_count;
  if (barrier.arrived_warps == expected) open_barrier(barrier);
}

struct Mbarrier {
  u32 address, count, phase;
  s64 awaited_arrivals, awaited_bytes;
  u32 refused_warps;
  Clock arriving, completed;
};
static List<Mbarrier> mbarriers;
static u32 failed_polls;  // Since an mbarrier last changed.

static int agent_of(const Mbarrier& barrier) {
  return kFirstMbarrier + (&barrier - mbarriers.items);
}

static Mbarrier& mbarrier_at(u32 address) {
  for (Mbarrier& barrier : mbarriers) {
    if (barrier.address == address && barrier.count) return barrier;
  }
  fail("an mbarrier is used that is not initialised");
}

static void advance(Mbarrier& barrier, s64 arrivals, s64 bytes) {
  barrier.awaited_arrivals -= arrivals;
  barrier.awaited_bytes -= bytes;
  failed_polls = 0;
  if (barrier.awaited_arrivals < 0) fail("an mbarrier got more arrivals than it expects");
  if (barrier.awaited_arrivals || barrier.awaited_bytes) return;
  barrier.arriving.of[agent_of(barrier)] = tick();
  barrier.completed = barrier.arriving;
  barrier.awaited_arrivals = barrier.count;
  barrier.refused_warps = 0;
  ++barrier.phase;
}

static void init_mbarrier(const Issue& x) {
  x.each([&](int lane) {
    const u32 address = x.address(0, lane), count = x.get<u32>(kAddressWords, lane);
    reach<Space::shared>(address, 8, writing());
    Mbarrier* barrier = mbarriers.begin();
    while (barrier < mbarriers.end() && barrier->address != address) ++barrier;
    const size_t index = barrier - mbarriers.begin();
    if (index == kAgents - kFirstMbarrier) fail("the simulator has only %zu mbarriers", index);
    if (index == mbarriers.size) mbarriers.resize(index + 1);
    mbarriers.items[index] = {address, count, 0, count, 0, 0, {}, {}};
  });
}

static void invalidate_mbarrier(const Issue& x) {
  x.each([&](int lane) { mbarrier_at(x.address(0, lane)).count = 0; });
}

// Operands: the phase as a result, the address, and the bytes to expect or else perhaps a count.
static void arrive_at_mbarrier(const Issue& x, bool expects_bytes) {
  x.each([&](int lane) {
    Mbarrier& barrier = mbarrier_at(x.address(1, lane));
    const s64 last = x.operand_count > 1 + kAddressWords ? x.get<u32>(1 + kAddressWords, lane) : 1;
    x.set<u64>(0, lane, barrier.phase);
    release(x.warp.index, barrier.arriving);
    advance(barrier, expects_bytes ? 1 : last, expects_bytes ? -last : 0);
  });
}

// Operands: the result, the address, and a phase or its parity. A warp that cannot know that the
// phase is over is told once that it is not, so that a wait with no loop around it shows.
static void poll_mbarrier(const Issue& x) {
  Mbarrier& barrier = mbarrier_at(x.address(1, __builtin_ctz(x.active)));
  Clock& clock = clocks[x.warp.index];
  const int agent = agent_of(barrier);
  const bool is_news = clock.of[agent] < barrier.completed.of[agent];
  const bool refused = is_news && !(barrier.refused_warps >> x.warp.index & 1);
  barrier.refused_warps |= 1u << x.warp.index;
  const bool over = !refused && (barrier.phase ^ x.uniform(1 + kAddressWords)) & 1;
  x.each([&](int lane) {
    if (u32(x.address(1, lane)) != barrier.address)
      fail("the simulator has a warp wait for one mbarrier at a time");
    x.set<pred>(0, lane, over);
  });
  if (over) clock.learn(barrier.completed);
  else if (++failed_polls > 1 << 16) fail("deadlock: an mbarrier's phase never completes");
}
