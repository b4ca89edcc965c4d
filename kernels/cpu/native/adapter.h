// Reads one adapter through its page table. pool.py describes its lines and addresses.
#pragma once

#include "cache_lines.h"
#include "products/instruction_set.h"

// T is the type of the pool's values.
template <class T>
class Adapter {
 public:
  Adapter(const Pool& pool, int slot)
      : storage_(static_cast<const T*>(pool.storage)),
        pages_(pool.page_table + slot * pool.slot_pages),
        page_shift_(pool.page_shift) {}

  const T* line(int64_t address) const {
    const int64_t page = pages_[address >> page_shift_];
    const int64_t line_in_page = address & ((1 << page_shift_) - 1);
    return storage_ + ((page << page_shift_) + line_in_page) * LINE;
  }

  // Loads values [at, at + LANES) of the vector at `address`.
  Vec values(int64_t address, int64_t at) const { return load(line(address + at / LINE) + at % LINE); }

  // Points `runs` at `count` runs of `length` lines, `stride` lines apart. A run that lies in pages which
  // are not neighbours is copied, and lasts until this thread's next call.
  void find_runs(int64_t address, int64_t stride, int64_t length, int64_t count, const T** runs) const {
    static thread_local Scratch<T> scratch;
    for (int64_t i = 0; i < count; i++) {
      const int64_t start = address + i * stride;
      if (is_contiguous(start, length)) {
        runs[i] = line(start);
      } else {
        T* copy = scratch.get(count * length * LINE) + i * length * LINE;
        copy_lines(start, length, copy);
        runs[i] = copy;
      }
    }
  }

 private:
  bool is_contiguous(int64_t address, int64_t length) const {
    const int64_t last_page = (address + length - 1) >> page_shift_;
    for (int64_t page = address >> page_shift_; page < last_page; page++) {
      if (pages_[page + 1] != pages_[page] + 1) {
        return false;
      }
    }
    return true;
  }

  void copy_lines(int64_t address, int64_t length, T* to) const {
    for (int64_t i = 0; i < length; i++) {
      std::memcpy(to + i * LINE, line(address + i), LINE * sizeof(T));
    }
  }

  const T* storage_;
  const int32_t* pages_;
  int64_t page_shift_;
};

// What an adapter does to one expert of a stack, or with NO_EXPERT to the module itself.
inline Entry entry_of(const Pool& pool, int slot, int64_t module, int64_t expert) {
  const Entry& own = entry_of(pool, slot, module);
  if (expert == NO_EXPERT) {
    return own;
  }
  Entry entry{};
  if (own.experts) {
    with_float_type(pool.dtype, [&]<class T>(T) {
      constexpr int64_t LINE_ENTRIES = LINE * sizeof(T) / sizeof(Entry);
      const char* line = (const char*)Adapter<T>(pool, slot).line(own.experts + expert / LINE_ENTRIES);
      std::memcpy(&entry, line + expert % LINE_ENTRIES * sizeof(Entry), sizeof entry);
    });
  }
  return entry;
}
