// Adds a dense tensor of four axes to a part of a larger one, whose last axis is contiguous.
KERNEL(T* target, const T* part, i64 count, i64 extent1, i64 extent2, i64 extent3, i64 stride0,
       i64 stride1, i64 stride2) {
  FOR_EACH(Index, i, count) {
    Index rest = i;
    Index place = split_off(rest, Index(extent3));
    place += split_off(rest, Index(extent2)) * stride2;
    place += split_off(rest, Index(extent1)) * stride1;
    T& sum = target[place + rest * stride0];
    sum = convert<T>(widen(sum) + widen(part[i]));
  }
}
