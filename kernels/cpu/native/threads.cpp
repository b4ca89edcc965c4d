#include "threads.h"

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "cache_lines.h"

namespace {

// Long enough to bridge two kernels, short enough to leave the core to the scheduler between steps.
constexpr auto SPIN_TIME = std::chrono::microseconds(60);
constexpr int SPINS_BETWEEN_CLOCK_READS = 32;

// The thread that calls run_tasks works too, on the first share.
constexpr size_t CALLER = 0;

// One thread's part of a job. Its unclaimed tasks are [end - left, end).
struct alignas(CACHE_LINE) Share {
  std::atomic<int64_t> left{0};
  int64_t end = 0;
};

struct Team {
  std::vector<Share> shares;
  TaskFunction task = nullptr;
  const void* context = nullptr;
  alignas(CACHE_LINE) std::atomic<int> job_number{0};
  alignas(CACHE_LINE) std::atomic<int> unfinished{0};
};

Team* team = nullptr;  // Never freed: its workers live as long as the process.

// Spins for a while, and then sleeps, until `value` is no longer `old`.
void await_change(const std::atomic<int>& value, int old) {
  const auto deadline = std::chrono::steady_clock::now() + SPIN_TIME;
  for (int spins = 1; value.load() == old; spins++) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (spins % SPINS_BETWEEN_CLOCK_READS == 0 && std::chrono::steady_clock::now() > deadline) {
      value.wait(old);
    }
  }
}

// Claims and runs a share's tasks until none is left. Returns how many it ran.
int run_share(Share& share) {
  int done = 0;
  int64_t left = share.left.load();
  while (left > 0) {
    // A claimed task keeps its job alive, so the job's fields are read only after the claim.
    // A failed claim updates `left`.
    if (share.left.compare_exchange_weak(left, left - 1)) {
      team->task(team->context, share.end - left);
      done++;
      left = share.left.load();
    }
  }
  return done;
}

void work_on_job(size_t self) {
  std::vector<Share>& shares = team->shares;
  int done = 0;
  for (size_t offset = 0; offset < shares.size(); offset++) {
    done += run_share(shares[(self + offset) % shares.size()]);
  }
  if (done == 0) {
    return;
  }
  const bool finished_job = team->unfinished.fetch_sub(done) == done;
  if (finished_job && self != CALLER) {
    team->unfinished.notify_one();
  }
}

void run_worker(size_t self) {
  int last_job = 0;
  while (true) {
    await_change(team->job_number, last_job);
    last_job = team->job_number.load();
    work_on_job(self);
  }
}

void share_out(int64_t count) {
  const int64_t threads = thread_count();
  int64_t begin = 0;
  for (int64_t thread = 0; thread < threads; thread++) {
    const int64_t end = ceil_div(count * (thread + 1), threads);
    Share& share = team->shares[thread];
    share.end = end;
    share.left = end - begin;
    begin = end;
  }
}

void await_end_of_job() {
  int unfinished = team->unfinished.load();
  while (unfinished != 0) {
    await_change(team->unfinished, unfinished);
    unfinished = team->unfinished.load();
  }
}

}  // namespace

void start_threads(int64_t count, const int32_t*) {
  if (team) {
    return;
  }
  team = new Team{.shares = std::vector<Share>(count)};
  for (int64_t self = CALLER + 1; self < count; self++) {
    std::thread(run_worker, self).detach();
  }
}

int thread_count() { return team->shares.size(); }

void run_tasks(int64_t count, TaskFunction task, const void* context) {
  if (count <= 1 || thread_count() == 1) {
    for (int64_t index = 0; index < count; index++) {
      task(context, index);
    }
    return;
  }
  team->task = task;
  team->context = context;
  team->unfinished = count;
  share_out(count);
  team->job_number++;
  team->job_number.notify_all();
  work_on_job(CALLER);
  await_end_of_job();
}
