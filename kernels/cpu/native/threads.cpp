// Every atomic operation here is sequentially consistent. Sleeper depends on that, on x86 as on Arm.
#include "threads.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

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
constexpr int64_t CALLER = 0;

// Each wake is a system call, so the threads wake each other along a tree with this many branches.
constexpr int64_t WAKES_PER_THREAD = 8;

INLINE void pause_spinning() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Where one thread waits for a condition. Whoever makes the condition true calls `wake` afterwards.
class alignas(CACHE_LINE) Sleeper {
 public:
  // Spins for a while, and then sleeps.
  template <class Condition>
  void await(const Condition& holds) {
    const auto deadline = std::chrono::steady_clock::now() + SPIN_TIME;
    for (int spins = 1; !holds(); spins++) {
      pause_spinning();
      if (spins % SPINS_BETWEEN_CLOCK_READS == 0 && std::chrono::steady_clock::now() > deadline) {
        asleep_ = 1;
        if (!holds()) {  // Either this sees the change, or `wake` sees the flag.
          syscall(SYS_futex, &asleep_, FUTEX_WAIT_PRIVATE, /*if it still is*/ 1, /*timeout=*/nullptr);
        }
        asleep_ = 0;
      }
    }
  }

  void wake() {
    if (asleep_ && asleep_.exchange(0)) {
      syscall(SYS_futex, &asleep_, FUTEX_WAKE_PRIVATE, /*threads=*/1);
    }
  }

 private:
  std::atomic<int32_t> asleep_{0};
};

struct Member {
  Sleeper sleeper;
  alignas(CACHE_LINE) std::atomic<int64_t> claimed_until{0};  // in this thread's share
};

// Tasks are numbered on from one job to the next. So a new job has no share to reset, and a thread that is late for
// an old one finds all its tasks claimed.
struct Job {
  int64_t begin;
  int64_t end;

  int64_t shares() const { return std::min<int64_t>(end - begin, thread_count()); }

  int64_t share_begin(int64_t share) const { return begin + ceil_div((end - begin) * share, shares()); }
};

struct Team {
  std::vector<Member> members;
  std::vector<pthread_t> handles;   // of the workers, by their place among the members
  std::vector<int32_t> processors;  // of each member, or empty if the system places them

  // The latest job.
  alignas(CACHE_LINE) std::atomic<int64_t> begin{0};
  std::atomic<int64_t> end{0};
  TaskFunction task = nullptr;
  const void* context = nullptr;
  bool is_running = false;  // Only the caller writes it, while no task runs.

  alignas(CACHE_LINE) std::atomic<int64_t> finished{0};  // tasks, of all jobs
};

Team* team = nullptr;  // Never freed: its workers live as long as the process.

// Claims and runs a share's tasks until none is left. Returns how many it ran.
int64_t run_share(const Job& job, int64_t share) {
  const int64_t begin = job.share_begin(share);
  const int64_t end = job.share_begin(share + 1);
  std::atomic<int64_t>& claimed_until = team->members[share].claimed_until;
  int64_t done = 0;
  int64_t seen = claimed_until;
  while (seen < end) {
    // A claimed task keeps its job alive, so the job's function is read only after the claim.
    // A failed claim updates `seen`.
    const int64_t task = std::max(seen, begin);
    if (claimed_until.compare_exchange_weak(seen, task + 1)) {
      team->task(team->context, task - job.begin);
      done++;
      seen = claimed_until;
    }
  }
  return done;
}

void wake_followers(const Job& job, int64_t self) {
  const int64_t first = self * WAKES_PER_THREAD + 1;
  const int64_t end = std::min(first + WAKES_PER_THREAD, job.shares());
  for (int64_t follower = first; follower < end; follower++) {
    team->members[follower].sleeper.wake();
  }
}

// The caller goes through every share, so that each task runs even if no worker comes.
void work_as_caller(const Job& job) {
  int64_t done = 0;
  for (int64_t share = 0; share < job.shares(); share++) {
    done += run_share(job, share);
  }
  team->finished += done;
}

// A worker helps only those 1, 2, 4, … places on. Otherwise every core would fetch every other's cache line.
void work_as_worker(const Job& job, int64_t self) {
  int64_t done = run_share(job, self);
  for (int64_t distance = 1; distance < job.shares(); distance *= 2) {
    done += run_share(job, (self + distance) % job.shares());
  }
  if (done > 0 && (team->finished += done) == job.end) {
    team->members[CALLER].sleeper.wake();
  }
}

void run_worker(int64_t self) {
  Job job{};
  while (true) {
    team->members[self].sleeper.await([&] { return team->end != job.end; });
    // If the next job starts between these two reads, `begin` is not below `end`, and there is no share.
    job.end = team->end;
    job.begin = team->begin;
    if (self < job.shares()) {
      wake_followers(job, self);
      work_as_worker(job, self);
    }
  }
}

// Pinning only speeds things up, so a worker that may not have its processor runs where it is.
void pin(int64_t worker) {
  const int32_t processor = team->processors[worker];
  std::vector<cpu_set_t> mask(processor / CPU_SETSIZE + 1);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  CPU_SET_S(processor, bytes, mask.data());
  pthread_setaffinity_np(team->handles[worker], bytes, mask.data());
}

// The caller is not pinned, because the threads that it starts would inherit that. When the system has moved it to a
// worker's processor, that worker takes the one that it left.
void make_way_for_caller() {
  std::vector<int32_t>& processors = team->processors;
  const int64_t holder = std::find(processors.begin(), processors.end(), sched_getcpu()) - processors.begin();
  if (holder != CALLER && holder < std::ssize(processors)) {
    std::swap(processors[holder], processors[CALLER]);
    pin(holder);
  }
}

}  // namespace

void start_threads(int64_t count, const int32_t* processors) {
  if (team) {
    return;
  }
  team = new Team{.members = std::vector<Member>(count), .handles = std::vector<pthread_t>(count)};
  if (processors) {
    team->processors.assign(processors, processors + count);
  }
  for (int64_t worker = CALLER + 1; worker < count; worker++) {
    std::thread thread(run_worker, worker);
    team->handles[worker] = thread.native_handle();
    thread.detach();
    pthread_setname_np(team->handles[worker], "lorakeet-kernel");
    if (processors) {
      pin(worker);
    }
  }
}

int thread_count() { return team->members.size(); }

void run_tasks(int64_t count, TaskFunction task, const void* context) {
  if (count <= 1 || thread_count() == 1 || team->is_running) {
    for (int64_t index = 0; index < count; index++) {
      task(context, index);
    }
    return;
  }
  if (!team->processors.empty()) {
    make_way_for_caller();
  }
  const int64_t begin = team->end;
  const Job job{.begin = begin, .end = begin + count};
  team->task = task;
  team->context = context;
  team->is_running = true;
  team->begin = job.begin;
  team->end = job.end;
  wake_followers(job, CALLER);
  work_as_caller(job);
  team->members[CALLER].sleeper.await([&] { return team->finished == job.end; });
  team->is_running = false;
}
