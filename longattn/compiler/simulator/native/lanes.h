// Instructions that work on registers alone: within each lane, and across the lanes of a warp.
#pragma once
#include "machine.h"

template <class To, class A, class B = void, class C = void, class D = void, class Operation>
INLINE void elementwise(const Issue& x, Operation operation) {
  x.set_all<To>(0, [&](int l) __attribute__((always_inline)) {
    return operation(x.get<A>(1, l), x.get<B>(2, l), x.get<C>(3, l), x.get<D>(4, l));
  });
}

template <class T> void check_divisor(const Issue& x) {
  x.each([&](int lane) {
    if (!x.get<T>(2, lane)) fail("integer division by zero");
  });
}

// The operation gets the carry as its fourth value, and gives its result at twice the width.
template <class T, class C, bool kSetsCarry, class Operation>
void with_carry(const Issue& x, Operation operation) {
  x.each([&](int l) {
    u32& carry = x.rows[kCarry].lane[l];
    const unsigned __int128 wide = operation(x.get<T>(1, l), x.get<T>(2, l), x.get<C>(3, l), carry);
    x.set<T>(0, l, wide);
    if (kSetsCarry) carry = wide >> kBits<T> != 0;
  });
}

template <class Whole, class Part> void pack(const Issue& x) {
  x.set_all<Whole>(0, [&](int lane) {
    Whole whole = 0;
    for (u32 i = 0; i < sizeof(Whole) / sizeof(Part); ++i) {
      whole |= Whole(x.get<Part>(1 + i, lane)) << i * kBits<Part>;
    }
    return whole;
  });
}

template <class Whole, class Part> void unpack(const Issue& x) {
  constexpr int kParts = sizeof(Whole) / sizeof(Part);
  for (int i = 0; i < kParts; ++i) {
    x.set_all<Part>(i, [&](int lane) { return x.get<Whole>(kParts, lane) >> i * kBits<Part>; });
  }
}

enum class Shuffle { up, down, bfly, idx };

// Operands: the result, whether its source was in range, a, b, c and the members.
template <Shuffle kMode> void shuffle(const Issue& x) {
  Row values, in_range;
  for (int lane = 0; lane < kLanes; ++lane) {
    const s32 b = x.get<u32>(3, lane) & 31, c = x.get<u32>(4, lane), segment = c >> 8 & 31;
    const s32 first = lane & segment, last = first | (c & 31 & ~segment);
    s32 source = kMode == Shuffle::up     ? lane - b
                 : kMode == Shuffle::down ? lane + b
                 : kMode == Shuffle::bfly ? lane ^ b
                                          : first | (b & ~segment);
    in_range.lane[lane] = kMode == Shuffle::up ? source >= last : source <= last;
    if (!in_range.lane[lane]) source = lane;
    // What an absent lane gives is undefined. All ones is NaN in every format.
    values.lane[lane] = x.active >> source & 1 ? x.row(2).lane[source] : ~0u;
  }
  x.write(x.row(0), values);
  x.write(x.row(1), in_range);
}

// The operation gets the members whose predicate holds, and all the members.
template <class To, class Operation> void vote(const Issue& x, Operation operation) {
  const Mask votes = true_lanes(x.row(1));
  x.set_all<To>(0, [&](int lane) {
    const Mask members = x.get<u32>(2, lane) & x.active;
    return operation(votes & members, members, 0, 0);
  });
}

template <class T, class Operation> void reduce(const Issue& x, Operation operation) {
  Mask known = 0;
  T total = 0;
  x.set_all<T>(0, [&](int lane) {
    const Mask members = x.get<u32>(2, lane) & x.active;
    if (members && members != known) {
      known = members;
      total = x.get<T>(1, __builtin_ctz(members));
      for (Mask left = members; left &= left - 1;) {
        total = operation(total, x.get<T>(1, __builtin_ctz(left)), 0, 0);
      }
    }
    return total;
  });
}

static void elect(const Issue& x) {
  const int leader = __builtin_ctz(x.active);
  x.set_all<u32>(0, [&](int) { return leader; });
  x.set_all<pred>(1, [&](int lane) { return lane == leader; });
}
