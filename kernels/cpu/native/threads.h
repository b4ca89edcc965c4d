// The one thread pool. Each thread works through its own share of a job in order, then helps others.
// A job ends when its tasks do, so a worker that is asleep or descheduled holds nobody up.
#pragma once

#include <algorithm>

#include "common.h"

using TaskFunction = void (*)(const void* context, int64_t index);

int thread_count();

// Calls task(context, index) for each index below `count`, and returns when all are done.
// A task may call it too, and then runs those tasks by itself.
void run_tasks(int64_t count, TaskFunction task, const void* context);

// Calls task(index) for each index below `count`.
template <class Task>
void parallel_for(int64_t count, const Task& task) {
  const TaskFunction call_task = [](const void* context, int64_t index) {
    (*static_cast<const Task*>(context))(index);
  };
  run_tasks(count, call_task, &task);
}

// Calls body(token) for each token, with a few tokens in each task.
template <class Body>
void for_each_token(int64_t tokens, const Body& body) {
  constexpr int64_t TASK_TOKENS = 8;
  parallel_for(ceil_div(tokens, TASK_TOKENS), [&](int64_t task) {
    const int64_t begin = task * TASK_TOKENS;
    const int64_t end = std::min(tokens, begin + TASK_TOKENS);
    for (int64_t token = begin; token < end; token++) {
      body(token);
    }
  });
}
