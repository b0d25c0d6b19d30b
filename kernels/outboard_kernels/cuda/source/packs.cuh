// Packs: the adjacent elements that a thread takes together, so that it moves 16 bytes at once.

#define FOR_EACH_ELEMENT(e, width) _Pragma("unroll") for (int e = 0; e < width; ++e)
#define FOR_EACH_PACK(i, count)                                                \
  for (Index i = ((Index)blockIdx.x * THREADS + threadIdx.x) * W; i < count; \
       i += (Index)gridDim.x * THREADS * W)

// A pack of one element stands for that element repeated.
template <class T, int W> struct alignas(sizeof(T) * W < 16 ? sizeof(T) * W : 16) Pack {
  T elements[W];
  INLINE T& operator[](int e) { return elements[e % W]; }
  INLINE T operator[](int e) const { return elements[e % W]; }
};

template <int W> struct Width { static constexpr int width = W; };

template <int WIDE, class Body> INLINE void with_packs(i64 width, Body body) {
  if (width == WIDE) body(Width<WIDE>());
  else body(Width<1>());
}

// The step from one element of a pack to the next is a number, or one of these.
template <int N> struct Step { INLINE operator int() const { return N; } };
#define repeated Step<0>()
#define adjacent Step<1>()

template <int W, class T, class S> INLINE auto load(const T* first, S step) {
  if constexpr (same<S, Step<0>>) {
    return Pack<T, 1>{{*first}};
  } else if constexpr (same<S, Step<1>>) {
    return *(const Pack<T, W>*)first;
  } else {
    Pack<T, W> pack;
    FOR_EACH_ELEMENT(e, W) pack[e] = first[e * step];
    return pack;
  }
}

template <int W, class T, class S> INLINE void store(T* first, S step, Pack<T, W> pack) {
  if constexpr (same<S, Step<1>>) *(Pack<T, W>*)first = pack;
  else FOR_EACH_ELEMENT(e, W) first[e * step] = pack[e];
}

template <class T, int W, class S> INLINE Pack<T, W> count(i64 first, S step) {
  Pack<T, W> pack;
  FOR_EACH_ELEMENT(e, W) pack[e] = T(first + e * step);
  return pack;
}

// Leaves the quotient in `index`, which is not negative, and gives the remainder.
template <class Index> INLINE Index split_off(Index& index, Index extent) {
  const Index whole = index;
  index = sizeof(Index) == 4 ? Index(u32(whole) / u32(extent)) : Index(u64(whole) / u64(extent));
  return whole - index * extent;
}
