// Calls a library's functions for the test process, under qemu. bridge.py is the other end, and explains the scheme.
//
// Usage: call_server LIBRARY MIRROR_FD. Requests come on stdin, and messages go to stdout.
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace {

constexpr uint64_t CHUNK = 1 << 17;
constexpr int MOST_CHUNKS = 1 << 14;

struct Request {
  char function[64];
  uint64_t arguments[8];
};

enum Kind : uint64_t { RETURNED, TOUCHED };

struct Message {
  Kind kind;
  uint64_t value;  // the function's result, or the address that it touched
};

// Integers and pointers travel in the same eight registers, and a function ignores those that it does not take.
using Function = uint64_t (*)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);

int mirror;
std::atomic_flag fetching;
void* mapped[MOST_CHUNKS];
int mapped_count = 0;

void require(bool condition, const char* failure) {
  if (!condition) {
    std::fprintf(stderr, "call_server: %s\n", failure);
    _exit(1);
  }
}

void send(Message message) { require(write(STDOUT_FILENO, &message, sizeof message) == sizeof message, "cannot write"); }

// Has the test process copy the chunk that a thread touched into the mirror, and maps it. The thread then tries again.
void fetch_chunk(int, siginfo_t* fault, void*) {
  while (fetching.test_and_set()) {
    usleep(50);
  }
  const uint64_t address = (uint64_t)fault->si_addr;
  send({TOUCHED, address});
  char copied;
  require(read(STDIN_FILENO, &copied, 1) == 1, "the test process has gone");

  const uint64_t start = address / CHUNK * CHUNK;
  void* chunk = mmap((void*)start, CHUNK, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, mirror, start);
  require(chunk != MAP_FAILED && mapped_count < MOST_CHUNKS, "cannot map a chunk");
  mapped[mapped_count++] = chunk;
  fetching.clear();
}

}  // namespace

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) {
    require(false, dlerror());
  }
  mirror = std::atoi(argv[2]);

  struct sigaction on_fault {};
  on_fault.sa_sigaction = fetch_chunk;
  on_fault.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &on_fault, nullptr);

  Request request;
  while (read(STDIN_FILENO, &request, sizeof request) == sizeof request) {
    const auto function = (Function)dlsym(library, request.function);
    require(function, "the library lacks the function");
    const auto [a, b, c, d, e, f, g, h] = request.arguments;
    const uint64_t result = function(a, b, c, d, e, f, g, h);
    while (mapped_count > 0) {
      munmap(mapped[--mapped_count], CHUNK);
    }
    send({RETURNED, result});
  }
  _exit(0);  // The library's threads never end.
}
