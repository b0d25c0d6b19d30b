// Just enough of CUDA to run our kernels on the host. A block's threads take turns, as fibers if
// the kernel has barriers.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)
#define __ffs __builtin_ffs
#define __shared__ static

struct Dimension { unsigned x; };
static Dimension threadIdx, blockIdx, blockDim, gridDim;

inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
template <class T> unsigned short to_half(T x) {
  return __builtin_bit_cast(unsigned short, _Float16(x));
}
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
inline unsigned long long nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}
template <class T> T atomicAdd(T* address, T x) { return std::exchange(*address, *address + x); }
template <class T> T atomicCAS(T* address, T expected, T x) {
  return std::exchange(*address, *address == expected ? x : *address);
}

static jmp_buf scheduler, fibers[1024];  // unlike swapcontext, these make no system call
static void (*thread_body)();
static unsigned running_threads;

inline void __syncthreads() {
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

template <class T> T __shfl_xor_sync(unsigned, T x, int bit) {
  static T board[1024];
  if (bit >= 32) __builtin_trap();
  board[threadIdx.x] = x;
  __syncthreads();
  x = board[threadIdx.x ^ bit];
  __syncthreads();
  return x;
}

inline void fiber() {
  for (;; --running_threads) __syncthreads(), thread_body();
}

inline void start_fibers(char* stacks, long stack_bytes) {
  static ucontext_t start;
  getcontext(&start);
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
    start.uc_stack = {stacks + threadIdx.x * stack_bytes, 0, size_t(stack_bytes)};
    makecontext(&start, fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&start);
  }
}

inline void run_block_as_fibers() {
  for (running_threads = blockDim.x; running_threads;) {
    if (running_threads != blockDim.x) __builtin_trap();  // some threads skipped a barrier
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
      if (!_setjmp(scheduler)) _longjmp(fibers[threadIdx.x], 1);
  }
}

inline void run_grid(void (*body)(), long blocks, long threads, char* stacks, long stack_bytes) {
  thread_body = body, gridDim.x = blocks, blockDim.x = threads;
  if (stacks) start_fibers(stacks, stack_bytes);
  for (blockIdx.x = blocks; blockIdx.x--;) {  // backwards: nothing may rely on an order
    if (stacks) run_block_as_fibers();
    else for (threadIdx.x = threads; threadIdx.x--;) body();
  }
}

static const long* arguments;

template <class... Parameters> long arity(void (*)(Parameters...)) { return sizeof...(Parameters); }

template <class... Parameters> void call(void (*kernel)(Parameters...)) {
  [&]<size_t... k>(std::index_sequence<k...>) {
    kernel(__builtin_bit_cast(Parameters, arguments[k])...);
  }(std::index_sequence_for<Parameters...>{});
}

#define HOST_ENTRY                                                                          \
  extern "C" __attribute__((visibility("default"))) long launch(                            \
      long blocks, long threads, const long* values, char* stacks, long stack_bytes) {      \
    arguments = values;                                                                     \
    run_grid(+[] { call(kernel); }, blocks, threads, stacks, stack_bytes);                  \
    return arity(kernel);                                                                   \
  }
