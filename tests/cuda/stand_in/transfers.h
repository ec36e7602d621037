// The instructions that touch memory, and those that the lanes of a warp execute together.
#pragma once
#include "arithmetic.h"

inline Space space_of(const Statement& s, const Operand& address) {
  if (s.has("param")) return address.space;  // a function's parameters are kept in local memory
  if (s.has("shared") || s.has("shared::cta")) return Space::kShared;
  return s.has("local") ? Space::kLocal : s.has("global") || s.has("const") ? Space::kGlobal : Space::kGeneric;
}

inline Bits address_in(const Warp& w, const Operand& address, int lane) {
  return w.registers[address.registers[0]][lane] + address.offset;
}

// The turns that shared memory has taken beyond the fewest. It serves 128 bytes' worth of lanes together,
// and each of its 32 banks gives one word in a turn.
inline long bank_conflicts = 0;

inline void count_conflicts(const Warp& w, Mask mask, Space space, const Operand& address, size_t size) {
  constexpr int kBanks = 32;
  int together = std::min<int>(kLanes, 4 * kBanks / size);
  for (int first = 0; first < kLanes; first += together) {
    uint32_t words[kBanks][kLanes];
    int counts[kBanks] = {}, turns = 1;
    FOR_LANES(n, mask & Mask(low_bits(together) << first)) {
      Bits at = address_in(w, address, n);
      if (space != Space::kShared && (space != Space::kGeneric || at / kSharedWindow != 1)) return;
      uint32_t word = uint32_t(at) / 4, *seen = words[word % kBanks];
      int& count = counts[word % kBanks];
      if (std::find(seen, seen + count, word) == seen + count) seen[count++] = word;
      turns = std::max(turns, count);
    }
    bank_conflicts += turns - 1;
  }
}

inline Action load_or_store(const Statement& s) {
  bool stores = s.name == "st";
  Operand address = s.operands[!stores], values = s.operands[stores];
  Space space = space_of(s, address);
  Type t = s.types[0];
  size_t size = t.bits * t.parts / 8, count = values.registers.size();
  return [=](Warp& w, Mask mask) {
    count_conflicts(w, mask, space, address, size * count);
    FOR_LANES(n, mask) {
      uint8_t* place = w.at(space, address_in(w, address, n), size * count, n, stores);
      for (int number : values.registers) {
        Bits& value = w.registers[number][n];
        if (stores) std::memcpy(place, &value, size);
        else value = 0, std::memcpy(&value, place, size), value = t.kind == 's' ? t.extended(value) : value;
        place += size;
      }
    }
  };
}

inline Action address_conversion(const Statement& s) {
  Space space = space_of(s, {});
  Bits window = space == Space::kShared ? kSharedWindow : space == Space::kLocal ? kLocalWindow : 0;
  return lanewise(s, [change = s.has("to") ? -window : window](Bits a, Bits, Bits, Bits) { return a + change; });
}

// A copy poisons its target at once and lands only when it is waited for, so a missing wait shows.
inline Action asynchronous_copy(const Statement& s) {
  if (s.has("commit_group")) return [](Warp& w, Mask mask) { FOR_LANES(n, mask) w.copies[n].emplace_back(); };
  if (s.has("wait_group") || s.has("wait_all")) {
    return [left = s.operands.empty() ? -1 : s[0]](Warp& w, Mask mask) {
      FOR_LANES(n, mask) {
        auto& groups = w.copies[n];
        if (left < 0) groups.emplace_back();
        for (; groups.size() > 1 + (left < 0 ? 0 : w.registers[left][n]); groups.pop_front())
          for (Copy& x : groups.front())
            std::memcpy(w.at(Space::kShared, x.target, x.bytes.size(), n, true), x.bytes.data(), x.bytes.size());
      }
    };
  }
  return [to = s.operands[0], from = s.operands[1], whole = s[2], part = s[3]](Warp& w, Mask mask) {
    count_conflicts(w, mask, Space::kShared, to, w.registers[whole][0]);
    FOR_LANES(n, mask) {
      Copy copy{address_in(w, to, n), std::vector<uint8_t>(w.registers[whole][n])};
      if (size_t size = uint32_t(w.registers[part][n]))
        std::memcpy(copy.bytes.data(), w.at(Space::kGlobal, address_in(w, from, n), copy.bytes.size(), n, false), size);
      std::memset(w.at(Space::kShared, copy.target, copy.bytes.size(), n, true), kPoison, copy.bytes.size());
      w.copies[n].back().push_back(std::move(copy));
    }
  };
}

inline Action shuffle(const Statement& s) {
  std::string mode = s.modifiers.at(1);
  return [=, results = s.operands[0].registers, a = s[1], b = s[2], c = s[3]](Warp& w, Mask mask) {
    Register values = w.registers[a];
    FOR_LANES(n, mask) {
      int lane = n, step = w.registers[b][n] & 31, segment = w.registers[c][n] >> 8 & 31;
      int limit = (lane & segment) | (w.registers[c][n] & 31 & ~segment);
      int source = mode == "up" ? lane - step : mode == "down" ? lane + step
                 : mode == "bfly" ? lane ^ step : (lane & segment) | (step & ~segment);
      bool exists = mode == "up" ? source >= limit : source <= limit;
      if (exists && !(mask >> source & 1)) fail(kLaunchFailure, "a shuffle reads a lane that has left");
      w.registers[results[0]][n] = values[exists ? source : lane];
      if (results.size() > 1) w.registers[results[1]][n] = exists;
    }
  };
}

inline Action vote(const Statement& s) {
  if (!s.has("any")) s.refuse();
  return [d = s[0], a = s[1], flip = s.operands[1].is_negated](Warp& w, Mask mask) {
    Bits any = 0;
    FOR_LANES(n, mask) any |= (w.registers[a][n] & 1) ^ flip;
    FOR_LANES(n, mask) w.registers[d][n] = any;
  };
}

inline void require_whole(Mask mask) {
  if (~mask) fail(kLaunchFailure, "only part of a warp reached a matrix instruction");
}

// Lanes 8i to 8i + 7 name the rows of matrix i. A lane gets word lane % 4 of row lane / 4 of each,
// or of its transpose, whose elements have 16 bits.
inline Action load_matrices(const Statement& s) {
  return [results = s.operands[0].registers, address = s.operands[1], transposes = s.has("trans")](Warp& w, Mask mask) {
    require_whole(mask);
    count_conflicts(w, low_bits(8 * results.size()), Space::kShared, address, 16);
    uint16_t rows[kLanes][8];
    for (size_t row = 0; row < 8 * results.size(); row++)
      std::memcpy(rows[row], w.at(Space::kShared, address_in(w, address, row), 16, row, false), 16);
    for (size_t i = 0; i < results.size(); i++) {
      auto element = [&](int row, int column) -> Bits { return transposes ? rows[8 * i + column][row] : rows[8 * i + row][column]; };
      FOR_LANES(n, mask) w.registers[results[i]][n] = element(n / 4, n % 4 * 2) | element(n / 4, n % 4 * 2 + 1) << 16;
    }
  };
}

// A 16 by 8 tile of float32 sums. A word of the factors holds one TF32 or two 16-bit values.
// Word k of row r of A is register r / 8 + 2 (k / 4) of lane 4 (r % 8) + k % 4, and word k of column c
// of B is register k / 4 of lane 4 c + k % 4. Sum i is in row lane / 4 + 8 (i / 2), column 2 (lane % 4) + i % 2.
inline Action multiply_matrices(const Statement& s) {
  Type t = s.types[1];
  if (!(s.has("m16n8k8") || s.has("m16n8k16")) || !t.is_float() || s.types[0].bits != 32) s.refuse();
  auto d = s.operands[0].registers, a = s.operands[1].registers, b = s.operands[2].registers, c = s.operands[3].registers;
  return [=](Warp& w, Mask mask) {
    require_whole(mask);
    int each = 32 / t.bits, depth = 4 * b.size() * each;
    double left[16][16], right[8][16];
    for (int term = 0; term < depth; term++) {
      int k = term / each, shift = term % each * t.bits;
      for (int r = 0; r < 16; r++) left[r][term] = number_in(t, w.registers[a[r / 8 + k / 4 * 2]][r % 8 * 4 + k % 4] >> shift);
      for (int n = 0; n < 8; n++) right[n][term] = number_in(t, w.registers[b[k / 4]][n * 4 + k % 4] >> shift);
    }
    FOR_LANES(n, mask) for (int i = 0; i < 4; i++) {
      double sum = same_bits<float>(w.registers[c[i]][n]);
      for (int term = 0; term < depth; term++) sum += left[n / 4 + i / 2 * 8][term] * right[n % 4 * 2 + i % 2][term];
      float near = sum;  // tensor cores are taken to round their sums toward zero
      w.registers[d[i]][n] = same_bits<uint32_t>(std::fabs(near) > std::fabs(sum) && std::isfinite(near) ? std::nextafter(near, 0.f) : near);
    }
  };
}

inline bool is_collective(const Statement& s) {
  return s.name == "shfl" || s.name == "vote" || s.name == "ldmatrix" || s.name == "mma" || s.name == "bar" || s.name == "barrier";
}

inline Action action_of(const Statement& s) {
  if (s.name == "ld" || s.name == "st") return load_or_store(s);
  if (s.name == "cvta") return address_conversion(s);
  if (s.name == "cp" && s.has("async")) return asynchronous_copy(s);
  if (s.name == "shfl") return shuffle(s);
  if (s.name == "vote") return vote(s);
  if (s.name == "ldmatrix") return load_matrices(s);
  if (s.name == "mma") return multiply_matrices(s);
  if (s.name == "trap") return [](Warp&, Mask) { fail(kLaunchFailure, "a trap"); };
  return arithmetic(s);
}
