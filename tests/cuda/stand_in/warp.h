// A warp's state, and a decoded instruction, which acts on any of its lanes.
#pragma once
#include <algorithm>
#include <array>
#include <deque>
#include <functional>

#include "memory.h"

constexpr int kLanes = 32;
using Mask = uint32_t;
using Register = std::array<Bits, kLanes>;
#define FOR_LANES(lane, mask) \
  for (Mask rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)

enum class Space { kGeneric, kGlobal, kShared, kLocal, kParameter };
// Where the other spaces lie among generic addresses.
constexpr Bits kSharedWindow = Bits(1) << 60, kLocalWindow = Bits(2) << 60;

struct Block {
  DeviceMemory* global;
  int device;
  SharedMemory shared;
  std::vector<uint8_t> parameters;
};

struct Copy {
  Bits target;
  std::vector<uint8_t> bytes;
};

struct Warp {
  Block* block;
  int number;
  std::vector<Register> registers;
  std::vector<uint8_t> local;  // each lane's, one after another
  Register carry;
  std::array<std::deque<std::vector<Copy>>, kLanes> copies;  // in groups; the last is still open

  uint8_t* at(Space space, Bits address, size_t size, int lane, bool writes) {
    if (space == Space::kGeneric && address >= kSharedWindow) {
      space = address >= kLocalWindow ? Space::kLocal : Space::kShared;
      address %= kSharedWindow;
    }
    if (address % size) fail(kMisaligned, "an access of ", size, " bytes is misaligned");
    if (space == Space::kShared) return block->shared.at(uint32_t(address), size, number, writes);
    if (space == Space::kParameter) return &block->parameters.at(address);
    if (space != Space::kLocal) return block->global->at(address, size, block->device);
    size_t each = local.size() / kLanes;
    if (address > each || address + size > each) fail(kIllegalAddress, "a local access is out of bounds");
    return &local[lane * each + address];
  }
};

using Action = std::function<void(Warp&, Mask)>;

struct Type {
  char kind = 0;  // b, u, s, f, h for bfloat16, t for TF32, or p for a predicate
  int bits = 0, parts = 1;
  bool is_float() const { return kind == 'f' || kind == 'h' || kind == 't'; }
  Bits mask() const { return ~Bits(0) >> (64 - bits); }
  int64_t extended(Bits x) const {
    return kind == 's' ? int64_t(x << (64 - bits)) >> (64 - bits) : x & mask();
  }
};

// Numbers and special registers are given registers too, so every operand is a list of those.
struct Operand {
  std::vector<int> registers;
  int64_t offset = 0;  // of an address
  bool is_negated = false;
  Space space = Space::kGeneric;  // of a variable that it names
};

struct Statement {
  std::string name, text;
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  std::vector<Operand> operands;

  bool has(const std::string& modifier) const {
    return std::find(modifiers.begin(), modifiers.end(), modifier) != modifiers.end();
  }
  int operator[](size_t n) const { return operands.at(std::min(n, operands.size() - 1)).registers.at(0); }
  [[noreturn]] void refuse() const { fail(kInvalidPtx, "the stand-in lacks the instruction ", text); }
};
