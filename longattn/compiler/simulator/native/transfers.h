// Loads, stores, atomics and cp.async.
#pragma once
#include "memory.h"

// `flags` is kAtomic for volatile and relaxed accesses, which do not race with each other.
template <Space kSpace, class T, int kCount> void load(const Issue& x, Stamp flags) {
  if (kSpace == Space::shared) count_conflicts(x, kCount, kCount * sizeof(T), x.active);
  T values[kCount][kLanes] = {};
  u64 addresses[kLanes], last = 0;
  for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = x.address(kCount, lane);
  const char* from = nullptr;
  int repeats = 0;
  x.each([&](int lane) {
    // Once two lanes have read a place, more change none of its stamps. Its bytes count once.
    repeats = from && addresses[lane] == last && !is_private<kSpace>(last) ? repeats + 1 : 0;
    last = addresses[lane];
    if (repeats == 1 && kSpace == Space::global) launch.counts.bytes_read -= kCount * sizeof(T);
    if (repeats < 2) from = reach<kSpace>(last, kCount * sizeof(T), reading(flags));
    for (int i = 0; i < kCount; ++i) memcpy(&values[i][lane], from + i * sizeof(T), sizeof(T));
  });
  for (int i = 0; i < kCount; ++i) x.set_all<T>(i, [&](int lane) { return values[i][lane]; });
}

template <Space kSpace, class T, int kCount> void store(const Issue& x, Stamp flags) {
  if (kSpace == Space::shared) count_conflicts(x, 0, kCount * sizeof(T), x.active);
  x.each([&](int lane) {
    T values[kCount];
    for (int i = 0; i < kCount; ++i) values[i] = x.get<T>(kAddressWords + i, lane);
    char* to = reach<kSpace>(x.address(0, lane), sizeof values, writing(flags), values);
    memcpy(to, values, sizeof values);
  });
}

// `red` has no result, so its address is operand 0. Only a compare-and-swap has a type C.
template <Space kSpace, class T, class C, int kAddress, class Operation>
void atomic(const Issue& x, Operation operation) {
  x.each([&](int lane) {
    char* at = reach<kSpace>(x.address(kAddress, lane), sizeof(T), writing(kAtomic));
    constexpr int kValue = kAddress + kAddressWords;
    u64 old = 0;
    memcpy(&old, at, sizeof(T));
    const u64 bits =
        encode<T>(operation(decode<T>(old), x.get<T>(kValue, lane), x.get<C>(kValue + 1, lane), 0));
    memcpy(at, &bits, sizeof(T));
    if (kAddress) x.set<T>(0, lane, old);
  });
}

// A thread's asynchronous accesses to shared memory, in the groups that it commits and waits for.
// Their bytes move at once, but any other access to them fails until the wait.
struct InFlight {
  struct Piece {
    u32 address, bytes, group;
  };
  List<Piece> pieces;
  u32 committed;

  INLINE char* begin(u64 address, u32 bytes, bool writes) {
    pieces.add({u32(address), bytes, committed});
    return reach<Space::shared>(address, bytes,
                                {stamp_of_agent(kInFlight) | kAsync, writes, false});
  }

  void wait(u32 newest_groups, Stamp* stamps, Stamp stamp) {
    pieces.remove_if([&](const Piece& piece) {
      const bool done = committed - piece.group > newest_groups;
      if (done) restamp_shared(stamps, piece.address, piece.bytes, stamp);
      return done;
    });
  }
};

static InFlight copies[kMaxThreads];

// Operands: the two addresses, the size, and perhaps how much of it is read and not zero.
INLINE void copy_async(const Issue& x, u32 bytes) {
  count_conflicts(x, 0, bytes, x.active);
  x.each([&](int lane) {
    const u32 read = x.get<u32>(x.operand_count - 1, lane);
    const u64 from = x.address(kAddressWords, lane);
    if (read > bytes) fail("a cp.async's source is larger than its destination");
    check_alignment(from, bytes);
    if (read) touch_global(from, read, reading(), nullptr);
    char* to = copies[launch.thread].begin(x.address(0, lane), bytes, true);
    if (read == bytes) return void(memcpy(to, reinterpret_cast<char*>(from), bytes));
    memset(to, 0, bytes);
    if (read) memcpy(to, reinterpret_cast<char*>(from), read);
  });
}

static void copy_async(const Issue& x) {
  const u32 bytes = x.uniform(2 * kAddressWords);
  if (bytes == 16) copy_async(x, 16);  // The usual size gets code of its own.
  else copy_async(x, bytes);
}

static void commit_copies(const Issue& x) {
  x.each([&](int) { ++copies[launch.thread].committed; });
}

static void wait_for_copies(const Issue& x, u32 newest_groups) {
  x.each([&](int) { copies[launch.thread].wait(newest_groups, shared_writes, writing().stamp); });
}
