// Lists what the adapters must do in one linear layer, and cuts it into tasks.
#pragma once

#include <vector>

#include "products/adapter_product.h"
#include "threads.h"

// The columns of an update that one task finishes.
constexpr int64_t NARROW_TASK_COLUMNS = 256;
constexpr int64_t WIDE_TASK_COLUMNS = 2048;

// Where one adapter's LoRA factors for this layer are, and which updates use them.
struct Extent {
  int64_t slot;
  int64_t address;
  int64_t lines;
  int64_t first_update;
  int64_t end_update;
};

// Ranks or columns [begin, end) of an update.
struct UpdateTask {
  int64_t update;
  int64_t begin;
  int64_t end;
};

// One object serves all of a thread's calls, so that its vectors are allocated once.
class AdapterWork {
 public:
  std::vector<Update> updates;
  std::vector<Extent> extents;
  std::vector<UpdateTask> shrinks;
  std::vector<UpdateTask> finishes;
  bool overlapped = false;  // whether the shrinks and expands run inside the base product's tasks

  void plan(const LinearCall& call, bool may_overlap) {
    const int64_t enough_tasks = TASKS_PER_THREAD * thread_count();
    find_updates(call);
    overlapped = may_overlap && std::ssize(extents) >= enough_tasks;
    share_out_scratch();
    cut_tasks(/*plenty=*/std::ssize(updates) >= enough_tasks);
  }

 private:
  static constexpr int64_t TASKS_PER_THREAD = 4;

  static bool changes_output(const Entry& entry) { return entry.rank || entry.dense || entry.gain || entry.shift; }

  void find_updates(const LinearCall& call) {
    updates.clear();
    extents.clear();
    const Segments& segments = call.segments;
    for (int64_t index = 0; index < segments.max_tiles; index++) {
      const TokenTile& tile = segments.tiles[index];
      if (tile.tokens == 0) {
        break;
      }
      find_updates_of(call, tile);
    }
  }

  void find_updates_of(const LinearCall& call, const TokenTile& tile) {
    int64_t column = 0;
    for (int64_t slice = 0; slice < MAX_SLICES; slice++) {
      const int64_t width = call.widths[slice];
      if (width == 0) {
        break;
      }
      const Entry entry = entry_of(call.segments.pool, tile.slot, call.first_module + slice, call.expert);
      if (changes_output(entry)) {
        updates.push_back({.tile = tile, .entry = entry, .column = column, .width = width});
      }
      if (entry.rank) {
        cover_last_update();
      }
      column += width;
    }
  }

  // Stretches the last extent over the last update's factors, or starts an extent if the adapter is another.
  void cover_last_update() {
    const int64_t index = std::ssize(updates) - 1;
    const Update& update = updates[index];
    const Entry& entry = update.entry;
    const int64_t slot = update.tile.slot;
    if (extents.empty() || extents.back().slot != slot) {
      extents.push_back({.slot = slot, .address = entry.a, .lines = 0, .first_update = index, .end_update = index});
    }
    Extent& extent = extents.back();
    const int64_t end_of_b = entry.b + entry.rank * ceil_div(update.width, LINE);
    extent.lines = std::max(extent.lines, end_of_b - extent.address);
    extent.end_update = index + 1;
  }

  static int64_t shrunk_size(const Update& update) { return round_up(update.tile.tokens * update.entry.rank, PANEL); }

  int64_t expanded_size(const Update& update) const {
    if (overlapped && update.entry.rank) {
      return update.tile.tokens * update.padded_width();
    }
    return 0;
  }

  void share_out_scratch() {
    int64_t total = 0;
    for (const Update& update : updates) {
      total += shrunk_size(update) + expanded_size(update);
    }
    float* next = scratch_.get(total);
    for (Update& update : updates) {
      update.shrunk = next;
      next += shrunk_size(update);
      if (expanded_size(update) > 0) {
        update.expanded = next;
        next += expanded_size(update);
      }
    }
  }

  // Long runs of memory read fastest, so updates are cut small only when there are too few to go round.
  void cut_tasks(bool plenty) {
    shrinks.clear();
    finishes.clear();
    const int64_t task_ranks = plenty ? VECTOR_GROUP : VECTOR_GROUP / 2;
    for (int64_t index = 0; index < std::ssize(updates); index++) {
      const Update& update = updates[index];
      if (!overlapped) {
        cut(shrinks, index, update.entry.rank, task_ranks);
      }
      const bool wide = plenty && !update.entry.dense;
      cut(finishes, index, update.width, wide ? WIDE_TASK_COLUMNS : NARROW_TASK_COLUMNS);
    }
  }

  static void cut(std::vector<UpdateTask>& tasks, int64_t update, int64_t total, int64_t size) {
    for (int64_t begin = 0; begin < total; begin += size) {
      tasks.push_back({.update = update, .begin = begin, .end = std::min(total, begin + size)});
    }
  }

  Scratch<float> scratch_;
};
