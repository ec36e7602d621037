// The CRC-32 of zlib, which an export needs no library for.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tvmx {

// It takes sixteen bytes in a step, since opening a model waits for it.
inline uint32_t Crc32(const char* data, size_t count) {
  constexpr size_t kStep = 16;
  // `effects[n][byte]` is what a byte adds to the sum when `n` more bytes follow it.
  static const auto effects = [] {
    std::array<std::array<uint32_t, 256>, kStep> tables;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t sum = byte;
      for (auto& table : tables) {
        for (int bit = 0; bit < 8; ++bit) sum = sum >> 1 ^ (sum & 1 ? 0xEDB88320 : 0);
        table[byte] = sum;
      }
    }
    return tables;
  }();
  auto* bytes = reinterpret_cast<const uint8_t*>(data);
  uint32_t sum = ~0u;
  for (; count >= kStep; count -= kStep, bytes += kStep) {
    uint32_t next = 0;
#pragma GCC unroll 16
    for (size_t n = 0; n < kStep; ++n) {
      uint8_t carried = n < 4 ? sum >> 8 * n : 0;
      next ^= effects[kStep - 1 - n][bytes[n] ^ carried];
    }
    sum = next;
  }
  for (; count; --count) sum = sum >> 8 ^ effects[0][(sum ^ *bytes++) & 0xFF];
  return ~sum;
}

}  // namespace tvmx
