// Working with the processor's caches: prefetching, strides, and aligned scratch memory.
#pragma once

#include <cstddef>
#include <vector>

#include "arguments.h"
#include "common.h"

constexpr int64_t CACHE_LINE = 64;

// Starts to fetch one cache line into the L2 cache.
INLINE void prefetch_line(const char* address) {
  constexpr int FOR_READING = 0;
  constexpr int INTO_L2 = 2;
  __builtin_prefetch(address, FOR_READING, INTO_L2);
}

INLINE void prefetch(const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += CACHE_LINE) {
    prefetch_line(static_cast<const char*>(from) + at);
  }
}

struct Memory {
  const char* start = nullptr;
  int64_t bytes = 0;
};

// Memory to fetch a step at a time, while multiplying.
struct Stream {
  const char* at = nullptr;
  int64_t step = 0;
};

// A stride for rows of `width` floats. An odd number of panels keeps neighbours out of each other's cache sets.
constexpr int64_t odd_stride(int64_t width) { return (ceil_div(width, PANEL) | 1) * PANEL; }

// Memory that one thread reuses, aligned to a cache line. Its contents do not survive growth.
template <class T>
class Scratch {
 public:
  T* get(int64_t count) {
    const size_t needed = (count * sizeof(T) + CACHE_LINE - 1) / CACHE_LINE;
    if (lines_.size() < needed) {
      lines_.assign(needed + needed / 2, {});
    }
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(CACHE_LINE) Line {
    char bytes[CACHE_LINE];
  };

  std::vector<Line> lines_;
};
