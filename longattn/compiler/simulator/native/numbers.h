// PTX's types, and the arithmetic that C++ has no operator for.
#pragma once
#include <fenv.h>
#include <stdint.h>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using f32 = float;
using f64 = double;
// These only name a format. Their values are computed as floats and bools.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct tf32 {
  u32 bits;
};
struct pred {
  u32 bits;
};

#define INLINE inline __attribute__((always_inline))

template <class A, class B> constexpr bool kSame = __is_same(A, B);
template <class T> constexpr int kBits = 8 * sizeof(T);
template <class T> constexpr T kLeast = T(-1) < 0 ? T(1ull << (kBits<T> - 1)) : 0;
template <class T> constexpr T kMost = ~kLeast<T>;

template <class To, class From> INLINE To bit_cast(From x) { return __builtin_bit_cast(To, x); }
template <class T> INLINE T least(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T most(T a, T b) { return a < b ? b : a; }

// The value that the low bits of a register stand for.
template <class T> INLINE auto decode(u64 bits) {
  if constexpr (kSame<T, f16>) return f32(bit_cast<_Float16>(u16(bits)));
  else if constexpr (kSame<T, bf16>) return bit_cast<f32>(u32(bits) << 16);
  else if constexpr (kSame<T, tf32>) return bit_cast<f32>(u32(bits) & ~0x1FFFu);
  else if constexpr (kSame<T, f32>) return bit_cast<f32>(u32(bits));
  else if constexpr (kSame<T, f64>) return bit_cast<f64>(bits);
  else if constexpr (kSame<T, pred>) return u32(bits) & 1;
  else return T(bits);
}

// Rounds to an odd last bit, so that a second rounding, to 16 bits, is as good as a single one.
INLINE f32 round_to_odd(f64 x) {
  const f32 near = x;
  if (near == x || x != x) return near;
  return bit_cast<f32>((bit_cast<u32>(near) - (__builtin_fabs(near) > __builtin_fabs(x))) | 1);
}

// The bits of a value as a T, rounded to the nearest. Integers are extended by their sign.
template <class T, class Value> INLINE u64 encode(Value x) {
  if constexpr (kSame<T, f16> || kSame<T, bf16>) {
    if constexpr (!kSame<Value, f32>) return encode<T>(round_to_odd(x));
    else if constexpr (kSame<T, f16>) return x != x ? 0x7FFF : bit_cast<u16>(_Float16(x));
    else {
      const u32 bits = bit_cast<u32>(x);
      return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
  } else if constexpr (kSame<T, f32>) return bit_cast<u32>(f32(x));
  else if constexpr (kSame<T, f64>) return bit_cast<u64>(f64(x));
  else if constexpr (kSame<T, pred>) return x & 1;
  else return T(x);
}

// Turns an operation on 16-bit floats into one on registers that hold two of them.
template <class Half, class Operation> INLINE auto pairwise(Operation operation) {
  return [=](u32 a, u32 b, u32 c, u32 d) -> u32 {
    auto half = [&](int shift) {
      auto of = [&](u32 pair) { return decode<Half>(pair >> shift); };
      return encode<Half>(operation(of(a), of(b), of(c), of(d))) << shift;
    };
    return half(0) | half(16);
  };
}

// The processor rounds in another direction while one of these lives.
struct Rounding {
  Rounding(int direction) { fesetround(direction); }
  ~Rounding() { fesetround(FE_TONEAREST); }
};

// The 16-bit float next to x in a direction. The nearest is that one, or its neighbour.
template <class Half> INLINE f32 round_toward(f64 x, int direction) {
  const u16 bits = encode<Half>(x);
  const f64 excess = __builtin_fabs(decode<Half>(bits)) - __builtin_fabs(x);
  const bool outward = direction == (x < 0 ? FE_DOWNWARD : FE_UPWARD);
  return decode<Half>(outward ? bits + (excess < 0) : bits - (excess > 0));
}

template <class T> INLINE T flush(T x, f64 smallest) {
  return __builtin_elementwise_abs(x) < T(smallest) ? __builtin_elementwise_copysign(T(0), x) : x;
}
template <class T> INLINE T saturate(T x) { return x > 0 ? least<T>(x, 1) : 0; }

// A number wins over NaN, and +0 is more than -0.
template <class T> INLINE T float_max(T a, T b) {
  return a > b || b != b || (a == b && __builtin_signbit(b)) ? a : b;
}
template <class T> INLINE T float_min(T a, T b) { return -float_max(-a, -b); }

// Within 2 units of the last place, as the instruction is. libm's would take a call for each lane.
INLINE f32 approximate_exp2(f32 x) {
  const f32 bounded = x > -160 ? least(x, 130.f) : -160, whole = __builtin_rintf(bounded);
  const f32 t = (bounded - whole) * 0.69314718056f;
  f32 sum = 1;
  for (int n = 7; n > 0; --n) sum = 1 + sum * (t * (1.f / n));
  auto power = [](s32 n) { return bit_cast<f32>((n + 127) << 23); };
  const s32 half = s32(whole) / 2;
  return x != x ? x : sum * power(half) * power(s32(whole) - half);
}

template <class T, class Float> INLINE T float_to_integer(Float x) {
  if (x != x) return sizeof(T) == 8 || sizeof(Float) == 8 ? T(1ull << (kBits<T> - 1)) : 0;
  return x <= Float(kLeast<T>) ? kLeast<T> : x >= Float(kMost<T>) ? kMost<T> : T(x);
}
template <class T> INLINE T clamp_integer(__int128 x) {
  return most<__int128>(kLeast<T>, least<__int128>(x, kMost<T>));
}

template <class T> INLINE T high_product(T a, T b) {
  if constexpr (sizeof(T) == 8) return __int128(a) * b >> 64;
  else return s64(a) * s64(b) >> kBits<T>;
}

// A divisor of 0 is reported by the caller, and only for the lanes that are active.
template <class T> INLINE T quotient(T a, T b) {
  if constexpr (sizeof(T) < 8) return b ? T(s64(f64(a) / f64(b))) : 0;
  else return !b ? 0 : kLeast<T> && b == T(-1) ? -a : a / b;
}

template <class T> INLINE T shift_left(T a, u32 count) { return count < kBits<T> ? a << count : 0; }
template <class T> INLINE T shift_right(T a, u32 count) {
  return count < kBits<T> ? a >> count : a < 0 ? -1 : 0;
}
INLINE u64 low_bits(u32 count) { return shift_left<u64>(1, count) - 1; }

template <class T> INLINE T extract_field(T a, u32 first, u32 count) {
  first &= 255;
  count &= 255;
  const u64 field = shift_right(a, first) & low_bits(count);
  const bool negative = kLeast<T> && count && shift_right(a, first + count - 1) & 1;
  return negative ? field | ~low_bits(count) : field;
}
template <class T> INLINE T insert_field(T field, T into, u32 first, u32 count) {
  const T place = shift_left<T>(low_bits(count & 255), first & 255);
  return (into & ~place) | (shift_left(field, first & 255) & place);
}
// -1 if there is none. In a negative number, the highest bit is the highest 0.
template <class T> INLINE s32 highest_bit(T a) {
  const u64 bits = a < 0 ? ~s64(a) : a;
  return bits ? 63 - __builtin_clzll(bits) : -1;
}

INLINE u32 permute_bytes(u32 a, u32 b, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const s8 byte = (u64(b) << 32 | a) >> 8 * (selector & 7);
    result |= u32(u8(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

// The sum of the products of a's parts with b's lowest bytes.
template <class Part, class Byte> INLINE u32 dot_product(u32 a, u32 b) {
  u32 sum = 0;
  for (u32 i = 0; i < 4 / sizeof(Part); ++i) sum += Part(a >> i * kBits<Part>) * Byte(b >> 8 * i);
  return sum;
}

INLINE u32 truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}
