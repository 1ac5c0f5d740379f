// Finds two accesses to one cell of memory that no barrier orders, whichever of them ran first.
//
// Each cell keeps stamps of its last write and reads. Each warp keeps a clock: for every other
// agent, the time before which that agent's accesses are ordered ahead of this warp's next ones.
#pragma once
#include "machine.h"

// The agents are the warps, then these.
enum Agent {
  kSeveralWarps = kMaxWarps,  // Only a barrier of the whole block orders it.
  kInFlight,                  // An asynchronous access that has not been waited for.
  kFirstMbarrier,             // A bulk copy is the work of the mbarrier that it signals.
  kAgents = kFirstMbarrier + 62,
};

// From its low bits up, a stamp is a thread or kMaxThreads + an agent, kAtomic, a time and kAsync.
constexpr Stamp kWho = 2047, kAtomic = 2048, kTick = 4096, kAsync = 1ull << 62;

struct Clock {
  Stamp of[kAgents];
  void learn(const Clock& other) {
    for (int agent = 0; agent < kAgents; ++agent) of[agent] = most(of[agent], other.of[agent]);
  }
};

// Time never goes back, so the stamps of earlier launches need no clearing.
static Stamp now, block_began;
static Stamp settled;  // The last barrier of the whole block. It orders all but async accesses.
static Clock clocks[kMaxWarps];

INLINE Stamp tick() { return now += kTick; }
INLINE int warp_of(int thread) { return u32(thread) / kLanes; }
INLINE int agent_of(Stamp stamp) {
  const int who = stamp & kWho;
  return who < kMaxThreads ? warp_of(who) : who - kMaxThreads;
}
INLINE Stamp stamp_of_agent(int agent) { return now | (kMaxThreads + agent); }

// Orders what a warp has done so far before whatever is ordered after `clock`.
static void release(int warp, Clock& clock) {
  clock.learn(clocks[warp]);
  clock.of[warp] = tick();
}

// Whether every schedule puts an access of this launch before what the current thread does now.
INLINE bool precedes(Stamp stamp) {
  const Stamp time = stamp & ~kAsync;
  if (time < block_began) return false;
  if (s32(stamp & kWho) == launch.thread) return true;
  return time < clocks[warp_of(launch.thread)].of[agent_of(stamp)];
}

// One stamp that stands for an earlier access, which is not ordered, and the current one.
INLINE Stamp merge(Stamp earlier, Stamp mine) {
  const Stamp atomic = earlier & mine & kAtomic;
  if (earlier < block_began) return (earlier & ~kAtomic) | atomic;
  const int warp = warp_of(launch.thread);
  return stamp_of_agent(agent_of(earlier) == warp ? warp : kSeveralWarps) | atomic;
}

[[noreturn]] static void fail_race(const char* space, const char* action, const char* earlier,
                                   Stamp stamp) {
  if (stamp & kAsync) {
    const char* what = agent_of(stamp) == kInFlight ? "cp.async or wgmma" : "bulk copy";
    fail("race in %s memory: a %s of what a %s %s, before the wait for it", space, action, what,
         earlier);
  }
  fail("race in %s memory: a %s of what another %s %s, with no barrier between", space, action,
       stamp < block_began ? "block" : "thread", earlier);
}

// The checks of one space of memory, which has forgotten every access before `since`.
struct Checks {
  const char* space;
  Stamp since;

  INLINE bool ordered(Stamp stamp) const { return (stamp & ~kAsync) < since || precedes(stamp); }

  INLINE void check(Stamp earlier, const char* did, Stamp mine, const char* does) const {
    if (!ordered(earlier) && !(earlier & mine & kAtomic)) fail_race(space, does, did, earlier);
  }

  INLINE Stamp after_read(Stamp read, Stamp mine) const {
    return ordered(read) || mine & kAsync ? mine : merge(read, mine);
  }

  // Threads of one block may all store the same value, as compilers have them do.
  INLINE Stamp after_write(Stamp write, Stamp mine, bool same_value) const {
    if (ordered(write)) return mine;
    if (!same_value || write < block_began || write & kAsync) check(write, "wrote", mine, "write");
    return merge(write, mine);
  }
};
