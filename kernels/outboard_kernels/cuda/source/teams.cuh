// Reductions. The lanes of a team share the terms of a result, and a power of two of them fits a
// block. Whichever of the two lies side by side in memory is taken in packs, by adjacent threads.

#define OPERATION(Name, function, start)                              \
  template <class T> struct Name {                                    \
    using Type = T;                                                   \
    static INLINE T identity() { return start; }                      \
    static INLINE T combine(T a, T b) { return function(a, b); }      \
  }
OPERATION(Add, add, T(0));
OPERATION(Maximum, maximum, lowest<T>());
OPERATION(Minimum, minimum, highest<T>());

// By size, so that a kernel's reductions share it.
template <int BYTES> INLINE void* shared_board() {
  __shared__ Pack<u8, BYTES> board[THREADS];
  return board;
}

// One lane's part of N results.
template <class Operation, int N> struct Running {
  using T = typename Operation::Type;
  Pack<T, N> parts;

  INLINE Running() { FOR_EACH_ELEMENT(e, N) parts[e] = Operation::identity(); }
  INLINE void take(int e, T term) { parts[e] = Operation::combine(parts[e], term); }

  // Takes in the parts of the thread whose number differs in this bit, as that thread does ours.
  INLINE void exchange(int bit) {
    Pack<T, N> theirs;
    if (bit < 32) {
      FOR_EACH_ELEMENT(e, N) theirs[e] = T(__shfl_xor_sync(~0u, +parts[e], bit));
    } else {
      const auto board = (Pack<T, N>*)shared_board<sizeof parts>();
      board[threadIdx.x] = parts;
      __syncthreads();
      theirs = board[threadIdx.x ^ bit];
      __syncthreads();
    }
    FOR_EACH_ELEMENT(e, N) take(e, theirs[e]);
  }
};

template <int RESULTS, int TERMS, bool LANES_ADJACENT, class Index> struct Teamwork {
  static constexpr int results = RESULTS;  // in a pack
  int lane, lanes, lane_distance;
  Index result, split, first_term, term_step;

  // A job is a tile of results, and one split of their terms.
  INLINE Teamwork(Index job, int lanes, Index tiles, Index splits) : lanes(lanes), split(job) {
    const int shift = __ffs(lanes) - 1, teams = THREADS >> shift, thread = threadIdx.x;
    const int team = LANES_ADJACENT ? thread >> shift : thread & (teams - 1);
    lane = LANES_ADJACENT ? thread & (lanes - 1) : (thread << shift) / THREADS;
    lane_distance = LANES_ADJACENT ? 1 : teams;
    result = (split_off(split, tiles) * teams + team) * RESULTS;
    first_term = (split * lanes + lane) * TERMS;
    term_step = splits * lanes * TERMS;
  }

  // Every thread of the block must call it, and each gets its team's results.
  template <class T, class Sum> INLINE Pack<T, RESULTS> total(Sum sum) const {
    _Pragma("unroll 1") for (int bit = 1; bit < lanes; bit *= 2) sum.exchange(bit * lane_distance);
    Pack<T, RESULTS> pack;
    FOR_EACH_ELEMENT(e, RESULTS) pack[e] = convert<T>(sum.parts[e]);
    return pack;
  }
};

template <int W, class Index> using Rows = Teamwork<1, W, true, Index>;
template <int W, class Index> using Columns = Teamwork<W, 1, false, Index>;

#define FOR_EACH_TERM(k, team, terms) \
  _Pragma("unroll 1") for (Index k = team.first_term; k < terms; k += team.term_step)
