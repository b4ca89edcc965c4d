// The one thread pool. Each thread works through its own share of a job in order, then helps the others.
// A job ends when its tasks do, so a worker that is asleep or descheduled holds nobody up.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

int thread_count();
void run_tasks(int64_t count, void (*task)(const void* context, int64_t index), const void* context);

template <class Task>
void parallel_for(int64_t count, const Task& task) {
  run_tasks(count, [](const void* context, int64_t index) { (*static_cast<const Task*>(context))(index); }, &task);
}

template <class Body>
void for_each_token(int64_t tokens, const Body& body) {
  constexpr int64_t TASK_TOKENS = 8;
  parallel_for((tokens + TASK_TOKENS - 1) / TASK_TOKENS, [&](int64_t task) {
    for (int64_t token = task * TASK_TOKENS; token < std::min(tokens, (task + 1) * TASK_TOKENS); token++) body(token);
  });
}

// Memory that one thread reuses, aligned to a cache line. Its contents do not survive growth.
template <class T>
class Scratch {
 public:
  T* get(int64_t count) {
    const size_t needed = (count * sizeof(T) + 63) / 64;
    if (lines_.size() < needed) lines_.assign(needed + needed / 2, {});
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line { char bytes[64]; };
  std::vector<Line> lines_;
};
