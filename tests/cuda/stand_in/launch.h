// Runs a grid: one block after another, and in each a warp at a time up to its next barrier.
#pragma once
#include "ptx.h"

using Extent = std::array<unsigned, 3>;

struct Launch {
  const Kernel* kernel;
  Extent grid, block;
  size_t dynamic_bytes;
  std::vector<uint8_t> parameters;
  int device;
  size_t most_blocks;  // the rest are left out, by a test that only counts
};

// Lanes that branched apart, by the place in the code that each group has reached.
using Paths = std::map<size_t, Mask>;

// The earliest path goes first, so that paths join again. Gives whether it stopped at a barrier.
inline bool advance(const Kernel& kernel, Warp& warp, Paths& paths) {
  for (paths.erase(kernel.code.size()); !paths.empty(); paths.erase(kernel.code.size())) {
    auto must_wait = [&](const auto& path) { return kernel.code[path.first].kind >= Instruction::kCollective; };
    auto chosen = paths.size() == 1 ? paths.begin() : std::find_if_not(paths.begin(), paths.end(), must_wait);
    if (chosen == paths.end()) fail(kLaunchFailure, "the lanes of a warp wait in different places");
    size_t at = chosen->first;
    Mask mask = chosen->second;
    chosen = paths.erase(chosen);
    size_t stop = chosen == paths.end() ? kernel.code.size() : chosen->first;
    while (at < stop) {
      const Instruction& x = kernel.code[at];
      if (x.kind >= Instruction::kCollective && !paths.empty()) break;
      at++;
      Mask active = mask;
      if (x.predicate >= 0)
        FOR_LANES(n, mask) active ^= Mask((warp.registers[x.predicate][n] & 1) == x.is_negated) << n;
      if (!active) continue;
      if (x.kind == Instruction::kBarrier) return paths[at] = mask, true;
      if (x.kind != Instruction::kJump) { x.action(warp, active); continue; }
      if (active == mask && paths.empty()) { at = kernel.labels[x.label]; continue; }
      paths[kernel.labels[x.label]] |= active, mask &= ~active;
      break;
    }
    if (mask) paths[at] |= mask;
  }
  return false;
}

inline void set_specials(const Launch& launch, Warp& warp, size_t block) {
  auto coordinate = [](size_t flat, const Extent& extent, int axis) {
    for (int n = 0; n < axis; n++) flat /= extent[n];
    return flat % extent[axis];
  };
  for (auto& [name, number] : launch.kernel->specials) {
    std::string kind = name.substr(0, name.find('.'));
    int axis = name.back() - 'x';
    Register& values = warp.registers[number];
    if (kind == "%tid") FOR_LANES(n, ~0u) values[n] = coordinate(warp.number * kLanes + n, launch.block, axis);
    else if (kind == "%ctaid") values.fill(coordinate(block, launch.grid, axis));
    else if (kind == "%ntid" || kind == "%nctaid") values.fill((kind == "%ntid" ? launch.block : launch.grid)[axis]);
    else fail(kInvalidPtx, "the stand-in lacks the name ", name);
  }
}

inline void run(const Launch& launch, DeviceMemory& memory) {
  const Kernel& kernel = *launch.kernel;
  size_t threads = launch.block[0] * launch.block[1] * launch.block[2];
  size_t blocks = size_t(launch.grid[0]) * launch.grid[1] * launch.grid[2];
  Block block{&memory, launch.device, {}, launch.parameters};
  std::vector<Warp> warps((threads + kLanes - 1) / kLanes);
  for (size_t n = 0; n < warps.size(); n++) {
    warps[n].block = &block, warps[n].number = n, warps[n].registers.resize(kernel.registers);
    for (auto [value, number] : kernel.numbers) warps[n].registers[number].fill(value);
    if (kernel.dynamic_register >= 0) warps[n].registers[kernel.dynamic_register].fill(kernel.shared_bytes);
  }
  // Backwards, so that a kernel that counts on the order of its blocks is likely to be wrong.
  for (size_t number = std::min(blocks, launch.most_blocks); number--;) {
    block.shared.reset(kernel.shared_bytes + launch.dynamic_bytes);
    std::vector<Paths> paths;
    for (Warp& warp : warps) {
      set_specials(launch, warp, number);
      warp.local.assign(kernel.local_bytes * kLanes, kPoison);
      for (auto& groups : warp.copies) groups.clear(), groups.emplace_back();
      paths.push_back({{0, Mask(low_bits(std::min<size_t>(kLanes, threads - warp.number * kLanes)))}});
    }
    for (size_t waiting = 1; waiting; block.shared.barrier()) {
      waiting = 0;
      for (Warp& warp : warps) {
        if (!advance(kernel, warp, paths[warp.number])) continue;
        size_t place = paths[warp.number].begin()->first;
        if (waiting && waiting != place) fail(kLaunchFailure, "warps wait at different barriers");
        waiting = place;
      }
    }
  }
}
