// Reads one adapter through its page table.
#pragma once

#include "calls.h"
#include "threads.h"

template <class T>
class Adapter {
 public:
  Adapter(const Segments& segments, int slot)
      : storage_(static_cast<const T*>(segments.storage)),
        pages_(segments.page_table + slot * segments.pages),
        shift_(segments.page_shift) {}

  const T* line(int64_t address) const {
    return storage_ + (((int64_t)pages_[address >> shift_] << shift_) + (address & ((1 << shift_) - 1))) * LINE;
  }

  // Values [at, at + LANES) of the vector at `address`.
  Vec values(int64_t address, int64_t at) const { return load(line(address + at / LINE) + at % LINE); }

  // Points `out` at `count` runs of `length` lines, `stride` lines apart. A run that lies in pages which
  // are not neighbours is copied, and lasts until this thread's next call.
  void runs(int64_t address, int64_t stride, int64_t length, int64_t count, const T** out) const {
    static thread_local Scratch<T> scratch;
    for (int64_t i = 0; i < count; i++, address += stride) {
      bool contiguous = true;
      for (int64_t page = address >> shift_; page < (address + length - 1) >> shift_; page++) {
        contiguous &= pages_[page + 1] == pages_[page] + 1;
      }
      out[i] = line(address);
      if (contiguous) continue;
      T* copy = scratch.get(count * length * LINE) + i * length * LINE;
      for (int64_t at = 0; at < length; at++) std::memcpy(copy + at * LINE, line(address + at), LINE * sizeof(T));
      out[i] = copy;
    }
  }

 private:
  const T* storage_;
  const int32_t* pages_;
  int64_t shift_;
};
