// A linear layer with its adapters.
//
// When many adapters each have a few tokens, reading them takes far longer than multiplying by them. Then each
// task of the base product fetches one adapter while it multiplies, and runs it while it is still in the L2 cache.
// Otherwise the base product comes first, then every shrink, then every expand.
#include "adapter_work.h"
#include "products/float_product.h"
#include "products/integer/integer_product.h"

namespace {

// The piece of an adapter that one of the base product's tasks fetches.
// A fetch past the end of a page is only wasted. T is the type of the pool's values, here and below.
template <class T>
Memory piece_to_fetch(const LinearCall& call, const AdapterWork& work, int64_t task, int64_t tasks) {
  const int64_t extents = std::ssize(work.extents);
  const int64_t which = task * extents / tasks;
  const Extent& extent = work.extents[which];

  // The tasks that come to the same extent each take one piece of it.
  const int64_t first_task = ceil_div(which * tasks, extents);
  const int64_t pieces = ceil_div((which + 1) * tasks, extents) - first_task;
  const int64_t address = extent.address + extent.lines * (task - first_task) / pieces;
  const T* start = Adapter<T>(call.segments.pool, extent.slot).line(address);
  return {.start = (const char*)start, .bytes = ceil_div(extent.lines * LINE * sizeof(T), pieces)};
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

template <class T, class Product>
void run_linear(const LinearCall& call, const Product& base, AdapterWork& work) {
  const int64_t tasks = base.tasks();
  // An expert's factors may be shared, and then lie too far apart to be fetched as one extent.
  work.plan(call, /*may_overlap=*/base.leaves_memory_idle() && call.expert == NO_EXPERT);

  parallel_for(tasks, [&](int64_t task) {
    if (work.overlapped) {
      base.run(task, piece_to_fetch<T>(call, work, task, tasks));
      run_fetched<T>(call, work, task, tasks);
    } else {
      const Memory already_cached{.start = (const char*)call.x.data, .bytes = 0};
      base.run(task, already_cached);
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
  static thread_local AdapterWork work;
  with_float_type(call->segments.pool.dtype, [&]<class T>(T) {
    if (call->blocks.values) {
      run_linear<T>(*call, IntegerProduct(*call), work);
    } else {
      run_linear<T>(*call, FloatProduct(*call), work);
    }
  });
}
