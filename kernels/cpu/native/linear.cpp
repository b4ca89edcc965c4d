// A linear layer with its adapters.
//
// When many adapters each have a few tokens, reading them takes far longer than multiplying by them. Then each
// task of the base product fetches one adapter while it multiplies, and runs it while it is still in the L2 cache.
// Otherwise the base product comes first, then every shrink, then every expand.
#include "base_product.h"
#include "updates.h"

namespace {

constexpr int64_t INPUT_BYTES = 256 << 10;  // of activations in a task, to stay in the L2 cache
constexpr int64_t TASK_PANELS = 4, TASK_COLUMNS = 256;

// Where one adapter's factors for this layer are, and its updates.
struct Extent { int64_t slot, address, lines, first_update, end_update; };

// Ranks or columns [begin, end) of an update.
struct Task { int64_t update, begin, end; };

struct AdapterWork {
  std::vector<Update> updates;
  std::vector<Extent> extents;
  std::vector<Task> shrinks, finishes;
  Scratch<float> scratch;
  bool overlapped = false;

  void list(const LinearCall& call, bool may_overlap) {
    find_updates(call);
    const int64_t enough = 4 * thread_count();
    overlapped = may_overlap && (int64_t)extents.size() >= enough;
    // Long runs of memory read fastest, so updates are split only when there are too few to go round.
    const bool plenty = (int64_t)updates.size() >= enough;
    int64_t values = 0;
    for (const Update& update : updates) values += shrunk_size(update) + expanded_size(update);
    float* free = scratch.get(values);
    shrinks.clear(), finishes.clear();
    for (int64_t index = 0; index < (int64_t)updates.size(); index++) {
      Update& update = updates[index];
      update.shrunk = std::exchange(free, free + shrunk_size(update));
      update.expanded = expanded_size(update) ? std::exchange(free, free + expanded_size(update)) : nullptr;
      if (!overlapped) split(shrinks, index, update.entry.rank, plenty ? VECTOR_GROUP : VECTOR_GROUP / 2);
      split(finishes, index, update.width, plenty && !update.entry.dense ? 8 * TASK_COLUMNS : TASK_COLUMNS);
    }
  }

 private:
  void find_updates(const LinearCall& call) {
    updates.clear(), extents.clear();
    const Segments& segments = call.segments;
    for (const Tile* tile = segments.tiles; tile < segments.tiles + segments.max_tiles && tile->count; tile++) {
      for (int64_t part = 0, column = 0; part < 3 && call.widths[part]; column += call.widths[part++]) {
        const Entry& entry = segments.entry(tile->slot, call.first_part + part);
        if (!(entry.rank | entry.dense | entry.gain | entry.shift)) continue;
        updates.push_back({*tile, entry, column, call.widths[part], nullptr, nullptr});
        if (!entry.rank) continue;
        const int64_t count = updates.size(), end = entry.b + entry.rank * ceil_div(call.widths[part], LINE);
        if (extents.empty() || extents.back().slot != tile->slot) extents.push_back({tile->slot, entry.a, 0, count - 1, 0});
        extents.back().lines = std::max(extents.back().lines, end - extents.back().address);
        extents.back().end_update = count;
      }
    }
  }

  static int64_t shrunk_size(const Update& update) { return round_up(update.tile.count * update.entry.rank, PANEL); }
  int64_t expanded_size(const Update& update) const {
    return overlapped && update.entry.rank ? update.tile.count * update.padded_width() : 0;
  }

  static void split(std::vector<Task>& tasks, int64_t update, int64_t total, int64_t size) {
    for (int64_t begin = 0; begin < total; begin += size) tasks.push_back({update, begin, std::min(total, begin + size)});
  }
};

// The piece of an adapter that task `turn` fetches over `terms` terms. A fetch past the end of a page is only wasted.
template <class A>
Stream share_of_adapters(const LinearCall& call, const AdapterWork& work, int64_t turn, int64_t turns, int64_t terms) {
  const int64_t count = work.extents.size(), which = turn * count / turns;
  const int64_t first = ceil_div(which * turns, count), shares = ceil_div((which + 1) * turns, count) - first;
  const Extent& extent = work.extents[which];
  const A* start = Adapter<A>(call.segments, extent.slot).line(extent.address + extent.lines * (turn - first) / shares);
  return {(const char*)start, std::min<int64_t>(64, ceil_div(2 * extent.lines * LINE * sizeof(A), shares * terms))};
}

// Runs the adapters whose last piece task `turn` has fetched.
template <class A>
void run_fetched(const LinearCall& call, const AdapterWork& work, int64_t turn, int64_t turns) {
  const int64_t count = work.extents.size();
  for (int64_t which = turn * count / turns; which < (turn + 1) * count / turns; which++) {
    for (int64_t index = work.extents[which].first_update; index < work.extents[which].end_update; index++) {
      const Update& update = work.updates[index];
      const Updater<A> updater(call, update);
      updater.shrink(0, update.entry.rank);
      for (int64_t begin = 0; update.expanded && begin < update.width; begin += 8 * TASK_COLUMNS) {
        const int64_t end = std::min(update.width, begin + 8 * TASK_COLUMNS);
        updater.expand(begin, end, update.expanded + begin, update.padded_width());
      }
    }
  }
}

template <class A>
void run_linear(const LinearCall& call, AdapterWork& work) {
  const int64_t tokens = *call.segments.token_count;
  const int64_t row_limit = std::max<int64_t>(7, INPUT_BYTES / 4 / call.x.width / MAX_ROWS) * MAX_ROWS;
  const int64_t block_rows = round_up(ceil_div(tokens, ceil_div(tokens, row_limit)), MAX_ROWS);
  const int64_t blocks = ceil_div(tokens, block_rows), passes = ceil_div(tokens, MAX_ROWS);
  const bool few_rows = blocks == 1 && passes > 1;
  const int64_t task_panels = few_rows ? panels_for(ceil_div(tokens, passes)) : TASK_PANELS;
  const int64_t groups = ceil_div(call.y.width, task_panels * PANEL);
  work.list(call, few_rows);
  const Matrix x = base_input(call);

  parallel_for(blocks * groups, [&](int64_t index) {
    const int64_t row = index / groups * block_rows, rows = std::min(block_rows, tokens - row);
    const Stream adapters = work.overlapped ? share_of_adapters<A>(call, work, index, groups, passes * call.x.width)
                                            : Stream{(const char*)call.x.data, 0};
    multiply_base(call, x, row, rows, index % groups * task_panels, task_panels, adapters);
    if (work.overlapped) run_fetched<A>(call, work, index, groups);
  });
  parallel_for(work.shrinks.size(), [&](int64_t index) {
    const Task& task = work.shrinks[index];
    Updater<A>(call, work.updates[task.update]).shrink(task.begin, task.end);
  });
  parallel_for(work.finishes.size(), [&](int64_t index) {
    const Task& task = work.finishes[index];
    Updater<A>(call, work.updates[task.update]).finish(task.begin, task.end);
  });
}

}  // namespace

EXPORT void linear(const LinearCall* call) {
  static AdapterWork work;
  with_dtype(call->segments.dtype, [&]<class A>(A) { run_linear<A>(*call, work); });
}
