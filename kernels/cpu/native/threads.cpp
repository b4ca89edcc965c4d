#include "threads.h"

#include <atomic>
#include <chrono>
#include <thread>

#include "calls.h"

namespace {

// Long enough to bridge two kernels, short enough to leave the core to the scheduler between steps.
constexpr auto SPIN = std::chrono::microseconds(60);

struct alignas(64) Share {
  std::atomic<int64_t> left{0};
  int64_t end = 0;
};

struct Team {
  std::vector<Share> shares;
  void (*task)(const void*, int64_t) = nullptr;
  const void* context = nullptr;
  alignas(64) std::atomic<int> job{0};
  alignas(64) std::atomic<int> unfinished{0};
};

Team* team = nullptr;  // Never freed: its workers live as long as the process.

void await_change(const std::atomic<int>& value, int old) {
  const auto deadline = std::chrono::steady_clock::now() + SPIN;
  for (int spins = 1; value.load() == old; spins++) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (spins % 32 == 0 && std::chrono::steady_clock::now() > deadline) value.wait(old);
  }
}

void work(Team& crew, size_t self) {
  int done = 0;
  for (size_t offset = 0; offset < crew.shares.size(); offset++) {
    Share& share = crew.shares[(self + offset) % crew.shares.size()];
    for (int64_t left = share.left.load(); left > 0;) {
      // A claimed task keeps its job alive, so the job's fields are read only after the claim.
      if (!share.left.compare_exchange_weak(left, left - 1)) continue;
      crew.task(crew.context, share.end - left);
      done++;
      left = share.left.load();
    }
  }
  if (done && crew.unfinished.fetch_sub(done) == done && self) crew.unfinished.notify_one();
}

}  // namespace

EXPORT void start_threads(int64_t count) {
  if (team) return;
  team = new Team{std::vector<Share>(count)};
  for (int64_t self = 1; self < count; self++) {
    std::thread([self] {
      for (int seen = 0;;) {
        await_change(team->job, seen);
        seen = team->job.load();
        work(*team, self);
      }
    }).detach();
  }
}

int thread_count() { return team->shares.size(); }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  const int64_t threads = thread_count();
  if (count <= 1 || threads == 1) {
    for (int64_t index = 0; index < count; index++) task(context, index);
    return;
  }
  team->task = task;
  team->context = context;
  team->unfinished = count;
  for (int64_t thread = 0, begin = 0; thread < threads; thread++) {
    Share& share = team->shares[thread];
    const int64_t end = (count * (thread + 1) + threads - 1) / threads;
    share.end = end;
    share.left = end - begin;
    begin = end;
  }
  team->job++;
  team->job.notify_all();
  work(*team, 0);
  while (const int left = team->unfinished.load()) await_change(team->unfinished, left);
}
