// Device memory. Its addresses are unmapped on the host, so a host that reads one crashes.
#pragma once
#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

using Bits = uint64_t;

// What ends a kernel or a call, with the error code that CUDA would give.
struct Fault : std::runtime_error {
  int code;
  Fault(int code, const std::string& text) : std::runtime_error(text), code(code) {}
};
enum {
  kInvalidValue = 1, kOutOfMemory = 2, kOldDriver = 35, kNoDevice = 100, kInvalidDevice = 101,
  kNoBinary = 209, kInvalidPtx = 218, kNotFound = 500, kIllegalAddress = 700, kMisaligned = 716,
  kLaunchFailure = 719, kNotInCapture = 900,
};

template <class... Parts>
[[noreturn]] void fail(int code, const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw Fault(code, text.str());
}

// Every float type reads these bytes as NaN, so a value that was never written shows.
constexpr uint8_t kPoison = 0xff;

class DeviceMemory {
 public:
  struct Block {
    Bits start;
    int device;
    std::vector<uint8_t> bytes;
  };
  size_t used = 0;

  Bits allocate(size_t size, int device) {
    void* start = mmap(nullptr, size + kGap, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) fail(kOutOfMemory, "out of memory");
    Bits address = reinterpret_cast<Bits>(start);
    blocks_[address] = {address, device, std::vector<uint8_t>(size, kPoison)};
    used += size;
    return address;
  }

  void release(Bits address) {
    auto found = blocks_.find(address);
    if (found == blocks_.end()) fail(kInvalidValue, "freeing what was not allocated");
    munmap(reinterpret_cast<void*>(address), found->second.bytes.size() + kGap);
    used -= found->second.bytes.size();
    blocks_.erase(found);
    last_ = nullptr;
  }

  // A `device` of -1 may reach them all, as a copy may.
  uint8_t* at(Bits address, size_t size, int device = -1) {
    if (!last_ || !holds(*last_, address, size)) {
      auto after = blocks_.upper_bound(address);
      if (after == blocks_.begin() || !holds((--after)->second, address, size))
        fail(kIllegalAddress, "an access of ", size, " bytes is out of bounds");
      last_ = &after->second;
    }
    if (device >= 0 && last_->device != device) fail(kIllegalAddress, "an access to another device's memory");
    return last_->bytes.data() + (address - last_->start);
  }

 private:
  static constexpr size_t kGap = 1 << 20;  // so that an overrun does not land in a neighbour
  static bool holds(const Block& block, Bits address, size_t size) {
    return address >= block.start && address - block.start + size <= block.bytes.size();
  }
  std::map<Bits, Block> blocks_;
  Block* last_ = nullptr;
};

// A block's shared memory. Two warps that touch a cell between the same barriers must both read it.
class SharedMemory {
 public:
  void reset(size_t size) {
    bytes_.assign(size, kPoison);
    cells_.resize(size / kCell + 1);
    barrier();
  }
  void barrier() { ++epoch_; }

  uint8_t* at(Bits offset, size_t size, int warp, bool writes) {
    if (offset > bytes_.size() || offset + size > bytes_.size())
      fail(kIllegalAddress, "an access to shared memory is out of bounds");
    uint32_t me = 1u << warp;
    for (Bits n = offset / kCell; n * kCell < offset + size; n++) {
      Cell& cell = cells_[n];
      if (cell.epoch != epoch_) cell = {epoch_, 0, 0};
      if ((cell.writers | (writes ? cell.readers : 0)) & ~me)
        fail(kLaunchFailure, "warps race in shared memory: a barrier is missing");
      (writes ? cell.writers : cell.readers) |= me;
    }
    return bytes_.data() + offset;
  }

 private:
  static constexpr size_t kCell = 2;
  struct Cell {
    uint32_t epoch, readers, writers;
  };
  std::vector<uint8_t> bytes_;
  std::vector<Cell> cells_;
  uint32_t epoch_ = 0;
};
