// Reductions. The threads (lanes) of a group share the terms of one result, and a block holds a
// power of two of groups. Adjacent threads take vectors of what is adjacent: terms, or results.

#define OPERATION(Name, function, start)                         \
  template <class T> struct Name {                               \
    using Type = T;                                              \
    static INLINE T identity() { return start; }                 \
    static INLINE T combine(T a, T b) { return function(a, b); } \
  }
OPERATION(Add, add, T(0));
OPERATION(Maximum, maximum, lowest<T>());
OPERATION(Minimum, minimum, highest<T>());

// There is one buffer for each size, so that a kernel's reductions share it.
template <int BYTES> INLINE void* shared_buffer() {
  __shared__ Vec<u8, BYTES> buffer[THREADS];
  return buffer;
}

// One lane's partial results, N of them.
template <class Operation, int N> struct Accumulator {
  using T = typename Operation::Type;
  Vec<T, N> parts;

  INLINE Accumulator() { FOR_EACH_ELEMENT(e, N) parts[e] = Operation::identity(); }
  INLINE void take(int e, T term) { parts[e] = Operation::combine(parts[e], term); }

  // Combines with the lane whose thread index differs in this bit: one round of a butterfly.
  INLINE void exchange(int bit) {
    Vec<T, N> theirs;
    if (bit < 32) {
      FOR_EACH_ELEMENT(e, N) theirs[e] = T(__shfl_xor_sync(~0u, +parts[e], bit));
    } else {
      const auto buffer = (Vec<T, N>*)shared_buffer<sizeof parts>();
      buffer[threadIdx.x] = parts;
      __syncthreads();
      theirs = buffer[threadIdx.x ^ bit];
      __syncthreads();
    }
    FOR_EACH_ELEMENT(e, N) take(e, theirs[e]);
  }
};

template <int RESULTS, int TERMS, bool LANES_ADJACENT, class Index> struct ThreadGroup {
  static constexpr int results = RESULTS;  // in a vector
  int lane, lanes, lane_distance;
  Index result, split, first_term, term_stride;

  // A block's number selects one tile of the results, and one split of their terms.
  INLINE ThreadGroup(Index block, int lanes, Index tiles, Index splits)
      : lanes(lanes), split(block) {
    const int shift = __ffs(lanes) - 1, groups = THREADS >> shift, thread = threadIdx.x;
    const int group = LANES_ADJACENT ? thread >> shift : thread & (groups - 1);
    lane = LANES_ADJACENT ? thread & (lanes - 1) : (thread << shift) / THREADS;
    lane_distance = LANES_ADJACENT ? 1 : groups;
    result = (split_off(split, tiles) * groups + group) * RESULTS;
    first_term = (split * lanes + lane) * TERMS;
    term_stride = splits * lanes * TERMS;
  }

  // Every thread of the block must call this, and each gets its group's results.
  template <class T, class Sum> INLINE Vec<T, RESULTS> total(Sum sum) const {
    _Pragma("unroll 1") for (int bit = 1; bit < lanes; bit *= 2) sum.exchange(bit * lane_distance);
    Vec<T, RESULTS> vec;
    FOR_EACH_ELEMENT(e, RESULTS) vec[e] = convert<T>(sum.parts[e]);
    return vec;
  }
};

template <int W, class Index> using Rows = ThreadGroup<1, W, true, Index>;
template <int W, class Index> using Columns = ThreadGroup<W, 1, false, Index>;

#define FOR_EACH_TERM(k, group, terms) \
  _Pragma("unroll 1") for (Index k = group.first_term; k < terms; k += group.term_stride)
