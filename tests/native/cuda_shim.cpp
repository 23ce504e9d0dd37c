// The fiber scheduler of the CUDA shim. It is compiled without sanitizers, and notifies them of each context switch.
#include "cuda_shim.h"

#include <sanitizer/common_interface_defs.h>
#include <sanitizer/tsan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

// Each symbol is null unless its sanitizer is linked.
#pragma weak __tsan_acquire
#pragma weak __tsan_release
#pragma weak __tsan_create_fiber
#pragma weak __tsan_get_current_fiber
#pragma weak __tsan_switch_to_fiber
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

ShimIndex threadIdx, blockIdx, blockDim, gridDim;

namespace shim {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kStackBytes = 64 * 1024;
// A deadlock is reported after this many scheduler passes, or atomics, in which no thread arrives at a barrier.
constexpr int kMaxIdlePasses = 1000;
constexpr int kMaxAtomicsBetweenBarriers = 200000;

struct Barrier {
  int arrival_count;
  unsigned generation;
  char clocks[2];  // The addresses of ThreadSanitizer's vector clocks, for even and odd generations.
};

struct Fiber {
  ucontext_t context;
  void* tsan_fiber;
  const void* stack;
  size_t stack_size;
  bool is_finished;
  const Barrier* barrier;  // If not null, the fiber is blocked while the barrier is in `generation`.
  unsigned generation;
};

Fiber scheduler, fibers[kMaxThreads];
alignas(64) char stacks[kMaxThreads][kStackBytes];
Barrier block_barriers[kMaxResidentBlocks], warp_barriers[kMaxThreads / 32];
Barrier scheduler_pass;  // Its generation counts the passes over all warps.
uint64_t lane_values[kMaxThreads / 32][2][32];
char launch_clock, completion_clock, fence_clock;
int block_size;
int current_thread;  // An index over the threads of all resident blocks.
bool has_barrier_arrival;
int atomics_since_barrier;
const std::function<void()>* current_kernel;

[[noreturn]] void exit_with_error(const char* message) {
  std::fprintf(stderr, "CUDA shim: %s\n", message);
  std::_Exit(3);
}

// Returns a pseudorandom integer in [0, bound).
unsigned draw_random(unsigned bound) {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return static_cast<unsigned>(state >> 33) % bound;
}

void release_clock(void* clock) {
  if (__tsan_release) __tsan_release(clock);
}

void acquire_clock(void* clock) {
  if (__tsan_acquire) __tsan_acquire(clock);
}

void switch_fiber(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_size);
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.tsan_fiber, __tsan_switch_to_fiber_no_sync);
  swapcontext(&from.context, &to.context);
  if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void wait_for_next_generation(const Barrier& barrier, unsigned generation) {
  Fiber& self = fibers[current_thread];
  self.barrier = &barrier;
  self.generation = generation;
  switch_fiber(self, scheduler);
  self.barrier = nullptr;
}

// Blocks until `thread_count` threads have arrived. It does not order memory accesses.
void arrive_and_wait(Barrier& barrier, int thread_count) {
  const unsigned generation = barrier.generation;
  if (++barrier.arrival_count == thread_count) {
    barrier.arrival_count = 0;
    ++barrier.generation;
  }
  has_barrier_arrival = true;
  atomics_since_barrier = 0;
  wait_for_next_generation(barrier, generation);
}

// Blocks until `thread_count` threads have arrived, and orders their memory accesses.
void sync_threads(Barrier& barrier, int thread_count) {
  void* clock = &barrier.clocks[barrier.generation % 2];
  release_clock(clock);
  arrive_and_wait(barrier, thread_count);
  acquire_clock(clock);
}

// The entry point of a fiber, which is reused across launches.
void run_fiber() {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_size);
  }
  for (Fiber& self = fibers[current_thread];; switch_fiber(self, scheduler)) {
    acquire_clock(&launch_clock);
    (*current_kernel)();
    release_clock(&completion_clock);
    self.is_finished = true;
  }
}

void create_fiber(int thread_index) {
  Fiber& fiber = fibers[thread_index];
  getcontext(&fiber.context);
  fiber.stack = fiber.context.uc_stack.ss_sp = stacks[thread_index];
  fiber.stack_size = fiber.context.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.context, run_fiber, 0);
  fiber.context.uc_stack = {};  // Otherwise AddressSanitizer clears the stack's redzones at every switch.
  if (__tsan_create_fiber) fiber.tsan_fiber = __tsan_create_fiber(0);
}

// Runs one warp until all its lanes are blocked or finished, which is a valid schedule on a GPU.
void run_warp(int first_block, int warp_index, int& unfinished_count) {
  for (bool has_progress = true; has_progress;) {
    has_progress = false;
    for (unsigned i = 0, permutation = draw_random(32); i < 32; ++i) {
      current_thread = warp_index * 32 + (i ^ permutation);
      Fiber& fiber = fibers[current_thread];
      if (fiber.is_finished || (fiber.barrier && fiber.barrier->generation == fiber.generation)) continue;
      threadIdx.x = current_thread % block_size;
      blockIdx.x = first_block + get_resident_block_index();
      switch_fiber(scheduler, fiber);
      unfinished_count -= fiber.is_finished;
      has_progress = true;
    }
  }
}

void run_resident_blocks(int first_block, int block_count) {
  const int thread_count = block_count * block_size, warp_count = thread_count / 32;
  for (int i = 0; i < thread_count; ++i) {
    if (!fibers[i].stack) create_fiber(i);
    fibers[i].is_finished = false;
  }
  release_clock(&launch_clock);
  for (int unfinished_count = thread_count, idle_passes = 0; unfinished_count > 0; ++scheduler_pass.generation) {
    has_barrier_arrival = false;
    for (int i = 0, first_warp = draw_random(warp_count); i < warp_count; ++i) {
      run_warp(first_block, (first_warp + i) % warp_count, unfinished_count);
    }
    idle_passes = has_barrier_arrival ? 0 : idle_passes + 1;
    if (idle_passes > kMaxIdlePasses) {
      exit_with_error("deadlock: threads wait at a barrier or shuffle that other threads never reach");
    }
  }
  acquire_clock(&completion_clock);
}

}  // namespace

void launch_kernel(int block_count, int threads_per_block, bool is_cooperative, const std::function<void()>& kernel) {
  const int resident_count = is_cooperative ? block_count : 1;
  if (block_count < 1 || resident_count > kMaxResidentBlocks || resident_count * threads_per_block > kMaxThreads ||
      threads_per_block % 32) {
    exit_with_error("invalid launch configuration");
  }
  if (__tsan_get_current_fiber) scheduler.tsan_fiber = __tsan_get_current_fiber();
  blockDim.x = threads_per_block;
  gridDim.x = block_count;
  block_size = threads_per_block;
  current_kernel = &kernel;
  for (int block = 0; block < block_count; block += resident_count) run_resident_blocks(block, resident_count);
}

int get_resident_block_index() { return current_thread / block_size; }

bool is_barrier_skipped(const char* file, int line) {
  static const char* const skipped_location = std::getenv("SKIP_BARRIER");
  if (!skipped_location) return false;
  char location[256];
  std::snprintf(location, sizeof location, "%s:%d", std::strrchr(file, '/') + 1, line);
  return std::strcmp(location, skipped_location) == 0;
}

void sync_block() { sync_threads(block_barriers[get_resident_block_index()], block_size); }

void sync_warp() { sync_threads(warp_barriers[current_thread / 32], 32); }

void fence_memory() {
  release_clock(&fence_clock);
  acquire_clock(&fence_clock);
}

void yield_to_other_warps() { wait_for_next_generation(scheduler_pass, scheduler_pass.generation); }

const uint64_t* gather_lanes(unsigned mask, uint64_t value) {
  if (mask != 0xffffffffu) exit_with_error("the mask of a shuffle or vote must select all lanes");
  Barrier& barrier = warp_barriers[current_thread / 32];
  uint64_t* values = lane_values[current_thread / 32][barrier.generation % 2];
  values[current_thread % 32] = value;
  arrive_and_wait(barrier, 32);
  return values;
}

void preempt_randomly() {
  if (++atomics_since_barrier > kMaxAtomicsBetweenBarriers) {
    exit_with_error("deadlock: a loop of atomics does not terminate");
  }
  if (draw_random(8) == 0) switch_fiber(fibers[current_thread], scheduler);
}

}  // namespace shim
