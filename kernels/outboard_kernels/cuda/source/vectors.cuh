// Vectors: W adjacent elements that a thread loads or stores together, up to 16 bytes at once.

#define FOR_EACH_ELEMENT(e, width) _Pragma("unroll") for (int e = 0; e < width; ++e)
#define FOR_EACH_VECTOR(i, count)                                            \
  for (Index i = ((Index)blockIdx.x * THREADS + threadIdx.x) * W; i < count; \
       i += (Index)gridDim.x * THREADS * W)

// A vector of one element stands for that element repeated.
template <class T, int W> struct alignas(sizeof(T) * W < 16 ? sizeof(T) * W : 16) Vec {
  T elements[W];
  INLINE T& operator[](int e) { return elements[e % W]; }
  INLINE T operator[](int e) const { return elements[e % W]; }
};

template <int W> struct Width { static constexpr int width = W; };

template <int WIDE, class Body> INLINE void with_vectors(i64 width, Body body) {
  if (width == WIDE) body(Width<WIDE>());
  else body(Width<1>());
}

// The stride from one element of a vector to the next is a number, or one of these constants.
template <int N> struct FixedStride { INLINE operator int() const { return N; } };
#define repeated FixedStride<0>()
#define adjacent FixedStride<1>()

template <int W, class T, class S> INLINE auto load(const T* first, S stride) {
  if constexpr (same<S, FixedStride<0>>) {
    return Vec<T, 1>{{*first}};
  } else if constexpr (same<S, FixedStride<1>>) {
    return *(const Vec<T, W>*)first;
  } else {
    Vec<T, W> vec;
    FOR_EACH_ELEMENT(e, W) vec[e] = first[e * stride];
    return vec;
  }
}

template <int W, class T, class S> INLINE void store(T* first, S stride, Vec<T, W> vec) {
  if constexpr (same<S, FixedStride<1>>) *(Vec<T, W>*)first = vec;
  else FOR_EACH_ELEMENT(e, W) first[e * stride] = vec[e];
}

template <class T, int W, class S> INLINE Vec<T, W> count(i64 first, S stride) {
  Vec<T, W> vec;
  FOR_EACH_ELEMENT(e, W) vec[e] = T(first + e * stride);
  return vec;
}

// Leaves the quotient in `index`, which is not negative, and returns the remainder.
template <class Index> INLINE Index split_off(Index& index, Index extent) {
  const Index whole = index;
  index = sizeof(Index) == 4 ? Index(u32(whole) / u32(extent)) : Index(u64(whole) / u64(extent));
  return whole - index * extent;
}
