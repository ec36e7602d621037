// The instructions that work in registers, lane by lane. Approximate ones are computed exactly.
#pragma once
#include <cfenv>
#include <cmath>
#include <limits>

#include "warp.h"

template <class To, class From>
To same_bits(From value) {
  To result{};
  std::memcpy(&result, &value, std::min(sizeof result, sizeof value));
  return result;
}

inline double number_in(Type type, Bits x) {
  if (type.kind == 'h') return same_bits<float>(uint32_t(x << 16));
  if (type.kind == 't') return same_bits<float>(uint32_t(x & 0xffffe000));
  return type.bits == 64 ? same_bits<double>(x) : type.bits == 32 ? same_bits<float>(x) : float(same_bits<_Float16>(x));
}

inline Bits bits_of(Type type, double x) {
  if (type.bits == 64) return same_bits<Bits>(x);
  if (std::isnan(x)) return type.mask() >> 1;
  if (type.kind == 'f' && type.bits == 16) return same_bits<uint16_t>(_Float16(x));
  uint32_t single = same_bits<uint32_t>(float(x));
  if (type.kind == 't') return (single + 0x1000) & 0xffffe000;
  return type.kind == 'h' ? (single + 0x7fff + (single >> 16 & 1)) >> 16 : single;
}

// `f` gets the lane's first four source operands; the last stands in for those that are missing.
template <class F>
Action lanewise(const Statement& s, F f) {
  return [f, d = s[0], a = s[1], b = s[2], c = s[3], e = s[4]](Warp& w, Mask mask) {
    Register* r = w.registers.data();
    FOR_LANES(n, mask) r[d][n] = f(r[a][n], r[b][n], r[c][n], r[e][n]);
  };
}

inline Action with_rounding(const Statement& s, Action action) {
  int mode = s.has("rz") ? FE_TOWARDZERO : s.has("rm") ? FE_DOWNWARD : s.has("rp") ? FE_UPWARD : FE_TONEAREST;
  if (mode == FE_TONEAREST) return action;
  return [=](Warp& w, Mask mask) { std::fesetround(mode), action(w, mask), std::fesetround(FE_TONEAREST); };
}

inline double flushed(double x) { return std::fabs(x) < std::numeric_limits<float>::min() ? x * 0 : x; }
inline double saturated(double x) { return x > 1 ? 1 : x > 0 ? x : 0; }

template <class F>
Action of_floats(const Statement& s, F f) {
  Type t = s.types[0];
  bool flushes = s.has("ftz") && t.bits == 32, saturates = s.has("sat");
  if (t.bits == 32 && !flushes && !saturates) {
    return with_rounding(s, lanewise(s, [f](Bits a, Bits b, Bits c, Bits) {
      return same_bits<uint32_t>(float(f(same_bits<float>(a), same_bits<float>(b), same_bits<float>(c))));
    }));
  }
  return with_rounding(s, lanewise(s, [=](Bits a, Bits b, Bits c, Bits) {
    Bits result = 0;
    for (int shift = 0; shift < t.parts * t.bits; shift += t.bits) {
      auto read = [&](Bits x) { return flushes ? flushed(number_in(t, x >> shift)) : number_in(t, x >> shift); };
      double value = f(read(a), read(b), read(c));
      result |= bits_of(t, saturates ? saturated(value) : flushes ? flushed(value) : value) << shift;
    }
    return result;
  }));
}

inline Action float_instruction(const Statement& s) {
#define CASE(text, formula) \
  if (s.name == text) return of_floats(s, [=](auto a, auto b, auto c) { return formula; })
  bool keeps_nan = s.has("NaN");
  Bits sign = s.types[0].parts > 1 ? 0x80008000 : Bits(1) << (s.types[0].bits - 1);
  if (s.name == "neg") return lanewise(s, [=](Bits a, Bits, Bits, Bits) { return a ^ sign; });
  if (s.name == "abs") return lanewise(s, [=](Bits a, Bits, Bits, Bits) { return a & ~sign; });
  CASE("add", a + b);
  CASE("sub", a - b);
  CASE("mul", a * b);
  CASE("div", a / b);
  CASE("fma", std::fma(a, b, c));
  CASE("min", keeps_nan && (a != a || b != b) ? a + b : a == b && std::signbit(b) ? b : std::fmin(a, b));
  CASE("max", keeps_nan && (a != a || b != b) ? a + b : a == b && std::signbit(a) ? b : std::fmax(a, b));
  CASE("copysign", std::copysign(b, a));
  CASE("rcp", 1 / a);
  CASE("sqrt", std::sqrt(a));
  CASE("rsqrt", 1 / std::sqrt(a));
  CASE("ex2", std::exp2(a));
  CASE("lg2", std::log2(a));
  CASE("sin", std::sin(a));
  CASE("cos", std::cos(a));
  CASE("tanh", std::tanh(a));
#undef CASE
  s.refuse();
}

// Sums of several words, which pass a carry from one instruction to the next.
inline Action with_carry(const Statement& s) {
  Type t = s.types[0];
  bool takes = s.name.back() == 'c', gives = s.has("cc"), multiplies = s.name[0] == 'm';
  bool subtracts = s.name[0] == 's', is_high = s.has("hi");
  return [=, d = s[0], a = s[1], b = s[2], c = s[3]](Warp& w, Mask mask) {
    FOR_LANES(n, mask) {
      unsigned __int128 x = w.registers[a][n] & t.mask(), y = w.registers[b][n] & t.mask();
      if (multiplies) x = x * y >> (is_high * t.bits) & t.mask(), y = w.registers[c][n] & t.mask();
      y += takes ? w.carry[n] : 0;
      x = subtracts ? x - y : x + y;
      w.registers[d][n] = Bits(x) & t.mask();
      if (gives) w.carry[n] = x >> t.bits != 0;
    }
  };
}

inline Bits permuted_bytes(Bits low, Bits high, Bits picks) {
  Bits both = uint32_t(low) | high << 32, result = 0;
  for (int n = 0; n < 4; n++, picks >>= 4) {
    int8_t byte = both >> 8 * (picks & 7);
    result |= Bits(uint8_t(picks & 8 ? byte >> 7 : byte)) << 8 * n;
  }
  return result;
}

inline Bits looked_up(Bits a, Bits b, Bits c, Bits table) {
  Bits result = 0;
  for (int n = 0; n < 8; n++)
    if (table >> n & 1) result |= (n & 4 ? a : ~a) & (n & 2 ? b : ~b) & (n & 1 ? c : ~c);
  return uint32_t(result);
}

inline Bits low_bits(Bits count) { return count > 63 ? ~Bits(0) : (Bits(1) << count) - 1; }

inline Action integer_instruction(const Statement& s) {
  Type t = s.types[0];
  if (s.has("cc") || s.name == "addc" || s.name == "subc" || s.name == "madc") return with_carry(s);
  bool is_signed = t.kind == 's', is_left = s.has("l"), clamps = s.has("clamp"), is_shift = s.has("shiftamt");
  int dropped = s.has("hi") ? t.bits : 0;
  auto wide = [=](Bits x) { return is_signed ? __int128(int64_t(x)) : __int128(x); };
  auto product = [=](Bits a, Bits b) { return Bits((unsigned __int128)wide(a) * wide(b) >> dropped); };
  // `a` and `b` are extended from the instruction's type. The others are as their registers hold them.
#define CASE(text, formula)                                                    \
  if (s.name == text)                                                          \
  return lanewise(s, [=](Bits raw_a, Bits raw_b, Bits c, Bits d) -> Bits {     \
    Bits a = t.extended(raw_a), b = t.extended(raw_b), count = uint32_t(raw_b); \
    return formula;                                                            \
  })
  CASE("add", a + b);
  CASE("sub", a - b);
  CASE("mul", product(a, b));
  CASE("mad", product(a, b) + c);
  CASE("div", b ? Bits(wide(a) / wide(b)) : ~Bits(0));
  CASE("rem", b ? Bits(wide(a) % wide(b)) : ~Bits(0));
  CASE("neg", -a);
  CASE("abs", int64_t(a) < 0 ? -a : a);
  CASE("min", wide(a) < wide(b) ? a : b);
  CASE("max", wide(a) < wide(b) ? b : a);
  CASE("and", a & b);
  CASE("or", a | b);
  CASE("xor", a ^ b);
  CASE("not", ~a & t.mask());
  CASE("shl", count > 63 ? 0 : a << count);
  CASE("shr", Bits(wide(a) >> std::min<Bits>(count, 64)));
  CASE("shf", (count = clamps ? std::min<Bits>(uint32_t(c), 32) : c & 31,
               is_left ? (a | b << 32) << count >> 32 : (a | b << 32) >> count));
  CASE("popc", __builtin_popcountll(a));
  CASE("clz", a ? __builtin_clzll(a) - 64 + t.bits : t.bits);
  CASE("bfind", !a ? ~Bits(0) : is_shift ? __builtin_clzll(a) - 64 + t.bits : 63 - __builtin_clzll(a));
  CASE("bfe", uint8_t(c) ? (Type{t.kind, uint8_t(c)}.extended(Bits(wide(a) >> uint8_t(b)))) : 0);
  CASE("bfi", (b & ~(low_bits(uint8_t(d)) << uint8_t(c))) | (a & low_bits(uint8_t(d))) << uint8_t(c));
  if (s.has("lo") && !is_signed && s.types.back().kind == 'u') {
    CASE("dp2a", c + uint16_t(a) * uint8_t(b) + (a >> 16) * uint8_t(b >> 8));
  }
  CASE("lop3", looked_up(a, b, c, d));
  CASE("prmt", permuted_bytes(a, b, c));
#undef CASE
  s.refuse();
}

// setp writes a predicate, and set a number.
inline Action comparison(const Statement& s) {
  enum { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
  static const std::map<std::string, int> outcomes = {
      {"lt", 1}, {"lo", 1}, {"eq", 2}, {"le", 3}, {"ls", 3}, {"gt", 4}, {"hi", 4}, {"ne", 5}, {"ge", 6}, {"hs", 6},
      {"num", 7}, {"nan", 8}, {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  Type t = s.types.back(), result = s.types[0];
  if (s.operands.size() != 3 || s.operands[0].registers.size() != 1) s.refuse();
  int wanted = outcomes.at(s.modifiers[0]);
  Bits yes = s.name == "setp" ? 1 : result.is_float() ? bits_of(result, 1) : t.parts > 1 ? t.mask() : result.mask();
  auto outcome = [](auto a, auto b) { return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered; };
  return lanewise(s, [=](Bits a, Bits b, Bits, Bits) {
    Bits all = 0;
    for (int shift = 0; shift < t.parts * t.bits; shift += t.bits) {
      int found = t.is_float()    ? outcome(number_in(t, a >> shift), number_in(t, b >> shift))
                  : t.kind == 's' ? outcome(t.extended(a), t.extended(b))
                                  : outcome(a & t.mask(), b & t.mask());
      all |= (found & wanted ? yes : 0) << shift;
    }
    return all;
  });
}

inline Action conversion(const Statement& s) {
  Type to = s.types[0], from = s.types[1];
  bool saturates = s.has("sat");
  long double (*whole)(long double) = s.has("rni") ? nearbyintl : s.has("rzi") ? truncl
                                    : s.has("rmi") ? floorl : s.has("rpi") ? ceill : nullptr;
  auto one = [=](Bits a) -> Bits {
    if (!from.is_float() && !to.is_float() && !saturates) return to.extended(from.extended(a));
    long double x = from.is_float() ? (long double)number_in(from, a)
                  : from.kind == 's' ? (long double)from.extended(a) : (long double)(a & from.mask());
    x = whole ? whole(x) : x;
    if (to.is_float()) return bits_of(to, saturates ? saturated(x) : to.bits == 32 ? double(float(x)) : double(x));
    long double top = to.mask() >> (to.kind == 's');
    x = x != x ? 0 : std::clamp(x, to.kind == 's' ? -top - 1 : 0, top);
    return x < 0 ? Bits(int64_t(x)) : Bits(x);
  };
  return with_rounding(s, lanewise(s, [=](Bits a, Bits b, Bits, Bits) {
    return to.parts > 1 ? one(a) << to.bits | one(b) : one(a);
  }));
}

// It also packs several registers into one, or unpacks one.
inline Action move(const Statement& s) {
  auto targets = s.operands[0].registers, sources = s.operands[1].registers;
  if (targets.size() == sources.size()) return lanewise(s, [](Bits a, Bits, Bits, Bits) { return a; });
  int bits = s.types[0].bits / std::max(targets.size(), sources.size());
  return [=](Warp& w, Mask mask) {
    FOR_LANES(n, mask) {
      Bits whole = sources.size() == 1 ? w.registers[sources[0]][n] : 0;
      for (size_t i = 0; sources.size() > 1 && i < sources.size(); i++)
        whole |= (w.registers[sources[i]][n] & low_bits(bits)) << i * bits;
      for (size_t i = 0; i < targets.size(); i++) w.registers[targets[i]][n] = whole >> i * bits;
    }
  };
}

inline Action arithmetic(const Statement& s) {
  if (s.types.empty()) s.refuse();
  if (s.name == "mov") return move(s);
  if (s.name == "cvt") return conversion(s);
  if (s.name == "setp" || s.name == "set") return comparison(s);
  if (s.name == "selp") return lanewise(s, [](Bits a, Bits b, Bits c, Bits) { return c & 1 ? a : b; });
  if (s.name == "testp") {
    int kinds = s.has("notanumber") << FP_NAN | s.has("infinite") << FP_INFINITE;
    bool is_inverse = s.has("finite");
    if (is_inverse) kinds = 1 << FP_NAN | 1 << FP_INFINITE;
    if (!kinds) s.refuse();
    return lanewise(s, [=, t = s.types[0]](Bits a, Bits, Bits, Bits) {
      return Bits((kinds >> std::fpclassify(number_in(t, a)) & 1) != is_inverse);
    });
  }
  return s.types[0].is_float() ? float_instruction(s) : integer_instruction(s);
}
