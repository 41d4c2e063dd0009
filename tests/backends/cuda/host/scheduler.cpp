// Runs a grid on the host, block by block. Each CUDA thread is a user-level thread with a stack of
// its own, which gives way only at a barrier or a shuffle. Operating-system threads would take
// milliseconds for a block where these take microseconds.
//
// This file is built without sanitizers, and tells whichever one is loaded about the threads.
// ThreadSanitizer is given only the order that CUDA promises: a launch's start and end, and
// __syncthreads. A switch orders nothing, and neither does a shuffle.
#include "scheduler.h"

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber
#pragma weak __tsan_acquire
#pragma weak __tsan_release
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_switch_to_fiber

uint3 threadIdx, blockIdx;
dim3 gridDim;

// Tests reach these through ctypes.
extern "C" {
int host_launches;       // how many were accepted
int host_skips_kernels;  // if set, a launch is checked and counted, and nothing runs
int host_error;          // if set, what every call of the runtime returns
void* host_last_stream;
}

namespace host {
namespace {

constexpr unsigned kMaxThreads = 1024, kLanes = 32;
constexpr size_t kStackBytes = 256 << 10;

enum class State { kAtShuffle, kAtBarrier, kDone };

struct Thread {
  void* resume[5];
  const void* stack;
  size_t stack_bytes;
  void* sanitizer_fiber;
  bool started;
  State state;
  double offered, received;
  int distance;
};

Thread pool[kMaxThreads], scheduler, *current;
void (*body)(const void*);
const void* argument;

// Addresses that stand for the points at which threads are ordered.
char may_start, all_done, barriers[2];
unsigned barriers_passed;

void acquire(void* point) {
  if (__tsan_acquire) __tsan_acquire(point);
}

void release(void* point) {
  if (__tsan_release) __tsan_release(point);
}

[[noreturn]] void fail(const char* what) {
  fprintf(stderr, "block (%u, %u): %s\n", blockIdx.x, blockIdx.y, what);
  abort();
}

void run_thread();

// swapcontext would make a system call for each switch, so a context only starts a thread.
[[noreturn]] __attribute__((noinline)) void jump(Thread& to) {
  if (to.started) __builtin_longjmp(to.resume, 1);
  static ucontext_t context;
  to.started = true;
  getcontext(&context);
  context.uc_stack = {const_cast<void*>(to.stack), 0, to.stack_bytes};
  makecontext(&context, run_thread, 0);
  setcontext(&context);
  abort();
}

void arrive(void* fake_stack) {
  if (!__sanitizer_finish_switch_fiber) return;
  const bool from_scheduler = current != &scheduler;
  __sanitizer_finish_switch_fiber(fake_stack, from_scheduler ? &scheduler.stack : nullptr,
                                  from_scheduler ? &scheduler.stack_bytes : nullptr);
}

__attribute__((noinline)) void switch_to(Thread& to) {
  Thread& from = *current;
  void* fake_stack = nullptr;
  current = &to;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  }
  if (__tsan_switch_to_fiber) {
    __tsan_switch_to_fiber(to.sanitizer_fiber, __tsan_switch_to_fiber_no_sync);
  }
  if (__builtin_setjmp(from.resume) == 0) jump(to);
  arrive(fake_stack);
}

void wait(State state) {
  current->state = state;
  switch_to(scheduler);
}

void run_thread() {
  arrive(nullptr);
  for (;;) {
    acquire(&may_start);
    body(argument);
    release(&all_done);
    wait(State::kDone);
  }
}

void create(Thread& thread) {
  thread.stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (thread.stack == MAP_FAILED) fail("no memory for a stack");
  thread.stack_bytes = kStackBytes;
  if (__tsan_create_fiber) thread.sanitizer_fiber = __tsan_create_fiber(0);
}

// Runs a warp until it is done or at a barrier, and says which.
State run_warp(Thread** lanes, unsigned first, bool backwards) {
  for (;;) {
    for (unsigned i = 0; i < kLanes; ++i) {
      const unsigned lane = backwards ? kLanes - 1 - i : i;
      threadIdx = {first + lane, 0, 0};
      switch_to(*lanes[lane]);
    }
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      if (lanes[lane]->state != lanes[0]->state) fail("a warp diverges at a shuffle or a barrier");
    }
    if (lanes[0]->state != State::kAtShuffle) return lanes[0]->state;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      lanes[lane]->received = lanes[lane ^ lanes[lane]->distance]->offered;
    }
  }
}

// The order of the threads and their places in the pool change with `serial`. A missing barrier
// then changes results, and two blocks that share an address do not look like one thread.
void run_block(unsigned size, unsigned serial) {
  Thread* threads[kMaxThreads];
  for (unsigned i = 0; i < size; ++i) threads[i] = &pool[(i + serial) % size];
  const bool backwards = serial % 2;
  const unsigned barriers_before = barriers_passed;
  for (;;) {
    unsigned waiting = 0;
    for (unsigned i = 0; i < size; i += kLanes) {
      const unsigned first = backwards ? size - kLanes - i : i;
      if (run_warp(threads + first, first, backwards) == State::kAtBarrier) waiting += kLanes;
    }
    if (waiting == 0) break;
    if (waiting < size) fail("some threads never reach a barrier");
    ++barriers_passed;
  }
  // The next block inherits this one's static stand-in for shared memory, so it has to follow it.
  if (barriers_passed != barriers_before) {
    acquire(&all_done);
    release(&may_start);
  }
}

bool is_valid(dim3 grid, dim3 block) {
  return grid.x - 1 < 0x7fffffff && grid.y - 1 < 65535 && grid.z == 1 &&
         block.x - 1 < kMaxThreads && block.x % kLanes == 0 && block.y == 1 && block.z == 1;
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, void (*kernel)(const void*),
                     const void* arguments) {
  static std::mutex one_at_a_time;
  static unsigned serial;
  const std::lock_guard lock(one_at_a_time);
  if (host_error) return static_cast<cudaError_t>(host_error);
  if (!is_valid(config.gridDim, config.blockDim)) return cudaErrorInvalidConfiguration;
  ++host_launches;
  host_last_stream = config.stream;
  if (host_skips_kernels) return cudaSuccess;

  for (unsigned i = 0; i < config.blockDim.x; ++i) {
    if (!pool[i].stack) create(pool[i]);
  }
  scheduler.started = true;
  if (__tsan_get_current_fiber) scheduler.sanitizer_fiber = __tsan_get_current_fiber();
  current = &scheduler;
  body = kernel;
  argument = arguments;
  gridDim = config.gridDim;
  release(&may_start);
  for (unsigned y = 0; y < gridDim.y; ++y) {
    for (unsigned x = 0; x < gridDim.x; ++x) {
      blockIdx = {x, y, 0};
      run_block(config.blockDim.x, serial++);
    }
  }
  acquire(&all_done);
  return cudaSuccess;
}

// Two points take turns, or a thread that has raced ahead to the next barrier would be ordered
// before one that is only now leaving this one.
void sync_block() {
  char* barrier = &barriers[barriers_passed % 2];
  release(barrier);
  wait(State::kAtBarrier);
  acquire(barrier);
}

double shuffle_xor(unsigned mask, double value, int distance) {
  if (mask != 0xffffffffu || distance / kLanes) fail("only whole warps can shuffle here");
  current->offered = value;
  current->distance = distance;
  wait(State::kAtShuffle);
  return current->received;
}

}  // namespace host

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  return static_cast<cudaError_t>(host_error);
}

const char* cudaGetErrorString(cudaError_t error) {
  static char text[32];
  snprintf(text, sizeof(text), "error %d", error);
  return text;
}
