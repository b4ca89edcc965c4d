// Runs jobs of many sizes on the thread pool, and fails unless each does its work. Usage: pool_check THREADS JOBS
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <vector>

#include "arguments.h"
#include "threads.h"

using namespace std::chrono_literals;

void require(bool condition, const char* failure) {
  if (!condition) {
    std::fprintf(stderr, "%s\n", failure);
    std::_Exit(1);
  }
}

// The counts are plain integers, so only the pool orders the threads' writes.
void check_that_each_task_runs_once(int tasks, bool has_slow_task) {
  std::vector<int> runs(tasks);
  parallel_for(tasks, [&](int64_t task) {
    if (has_slow_task && task == tasks - 1) {
      std::this_thread::sleep_for(200us);  // The others fall asleep meanwhile.
    }
    runs.at(task)++;
  });
  require(std::ranges::count(runs, 1) == tasks, "a task did not run exactly once");
}

// No task ends until all have begun, so each needs a thread of its own.
void check_that_sleepers_wake(int tasks) {
  std::this_thread::sleep_for(20ms);
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  std::atomic<int> begun = 0;
  parallel_for(tasks, [&](int64_t) {
    begun++;
    while (begun < tasks) {
      require(std::chrono::steady_clock::now() < deadline, "a worker did not wake");
      std::this_thread::sleep_for(1ms);
    }
  });
}

int main(int, char** argv) {
  const int threads = std::atoi(argv[1]);
  const int jobs = std::atoi(argv[2]);
  start_threads(threads, nullptr);
  std::mt19937 random(0);
  for (int job = 0; job < jobs; job++) {
    check_that_each_task_runs_once(random() % (5 * threads), /*has_slow_task=*/job % 50 == 0);
  }
  check_that_sleepers_wake(threads);
  check_that_sleepers_wake(threads / 2 + 1);
}
