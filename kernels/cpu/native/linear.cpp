// A linear layer with its adapters.
//
// When many adapters each have a few tokens, reading them takes far longer than multiplying by them. Then each
// task of the base product fetches one adapter while it multiplies, and runs it while it is still in the L2 cache.
// Otherwise the base product comes first, then every shrink, then every expand.
#include "adapter_work.h"
#include "products/base_product.h"

namespace {

// How the base product is cut into tasks: the tokens into blocks of rows, and the outputs into groups of panels.
class BaseTasks {
 public:
  explicit BaseTasks(const LinearCall& call)
      : tokens_(*call.segments.token_count), panels_(ceil_div(call.y.width, PANEL)) {
    const int64_t rows_in_cache = INPUT_BYTES / (int64_t)sizeof(float) / call.x.width;
    const int64_t most_rows = std::max(LEAST_BLOCK_PASSES, rows_in_cache / MAX_ROWS) * MAX_ROWS;
    const int64_t fewest_blocks = ceil_div(tokens_, most_rows);
    block_rows_ = round_up(ceil_div(tokens_, fewest_blocks), MAX_ROWS);
    blocks_ = ceil_div(tokens_, block_rows_);
    group_panels_ = few_rows() ? panels_for(ceil_div(tokens_, passes())) : GROUP_PANELS;
    groups_ = ceil_div(panels_, group_panels_);
  }

  int64_t count() const { return blocks_ * groups_; }

  // The number of register tiles that it takes to cover the tokens.
  int64_t passes() const { return ceil_div(tokens_, MAX_ROWS); }

  // Whether one block holds all the tokens, and each weight is used by several passes. That leaves memory idle.
  bool few_rows() const { return blocks_ == 1 && passes() > 1; }

  OutputBlock block(int64_t task) const {
    const int64_t first_row = task / groups_ * block_rows_;
    const int64_t first_panel = task % groups_ * group_panels_;
    return {
        .first_row = first_row,
        .rows = std::min(block_rows_, tokens_ - first_row),
        .first_panel = first_panel,
        .panels = std::min(group_panels_, panels_ - first_panel),
    };
  }

 private:
  static constexpr int64_t INPUT_BYTES = 256 << 10;  // of activations in a block, to stay in the L2 cache
  static constexpr int64_t LEAST_BLOCK_PASSES = 7;
  static constexpr int64_t GROUP_PANELS = 4;

  int64_t tokens_;
  int64_t panels_;
  int64_t block_rows_;
  int64_t blocks_;
  int64_t group_panels_;
  int64_t groups_;
};

// The piece of an adapter that one of the base product's tasks fetches over `terms` terms.
// A fetch past the end of a page is only wasted. T is the type of the pool's values, here and below.
template <class T>
Stream piece_to_fetch(const LinearCall& call, const AdapterWork& work, int64_t task, int64_t tasks, int64_t terms) {
  const int64_t extents = std::ssize(work.extents);
  const int64_t which = task * extents / tasks;
  const Extent& extent = work.extents[which];

  // The tasks that come to the same extent each take one piece of it.
  const int64_t first_task = ceil_div(which * tasks, extents);
  const int64_t pieces = ceil_div((which + 1) * tasks, extents) - first_task;
  const int64_t address = extent.address + extent.lines * (task - first_task) / pieces;
  const T* start = Adapter<T>(call.segments.pool, extent.slot).line(address);

  const int64_t extent_bytes = extent.lines * LINE * sizeof(T);
  const int64_t bytes_for_two_terms = ceil_div(2 * extent_bytes, pieces * terms);
  return {.at = (const char*)start, .step = std::min(CACHE_LINE, bytes_for_two_terms)};
}

template <class T>
void shrink_and_expand(const LinearCall& call, const Update& update) {
  if (!update.expanded) {
    return;  // This module has no LoRA factors.
  }
  const Updater<T> updater(call, update);
  updater.shrink(0, update.entry.rank);
  for (int64_t begin = 0; begin < update.width; begin += WIDE_TASK_COLUMNS) {
    const int64_t end = std::min(update.width, begin + WIDE_TASK_COLUMNS);
    updater.expand(begin, end, update.expanded + begin, update.padded_width());
  }
}

// Runs the adapters whose last piece `task` has fetched.
template <class T>
void run_fetched(const LinearCall& call, const AdapterWork& work, int64_t task, int64_t tasks) {
  const int64_t extents = std::ssize(work.extents);
  const int64_t end = (task + 1) * extents / tasks;
  for (int64_t which = task * extents / tasks; which < end; which++) {
    const Extent& extent = work.extents[which];
    for (int64_t index = extent.first_update; index < extent.end_update; index++) {
      shrink_and_expand<T>(call, work.updates[index]);
    }
  }
}

template <class T>
void run_linear(const LinearCall& call, AdapterWork& work) {
  const BaseTasks tasks(call);
  work.plan(call, /*may_overlap=*/tasks.few_rows());
  const Matrix x = base_input(call);

  parallel_for(tasks.count(), [&](int64_t task) {
    if (work.overlapped) {
      const int64_t terms = tasks.passes() * call.x.width;
      multiply_base(call, x, tasks.block(task), piece_to_fetch<T>(call, work, task, tasks.count(), terms));
      run_fetched<T>(call, work, task, tasks.count());
    } else {
      const Stream already_cached{.at = (const char*)call.x.data, .step = 0};
      multiply_base(call, x, tasks.block(task), already_cached);
    }
  });
  parallel_for(work.shrinks.size(), [&](int64_t index) {
    const UpdateTask& task = work.shrinks[index];
    Updater<T>(call, work.updates[task.update]).shrink(task.begin, task.end);
  });
  parallel_for(work.finishes.size(), [&](int64_t index) {
    const UpdateTask& task = work.finishes[index];
    Updater<T>(call, work.updates[task.update]).finish(task.begin, task.end);
  });
}

}  // namespace

void linear(const LinearCall* call) {
  static AdapterWork work;
  with_float_type(call->segments.pool.dtype, [&]<class T>(T) { run_linear<T>(*call, work); });
}
