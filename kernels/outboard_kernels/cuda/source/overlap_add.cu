// Sums the windows, which may have any strides, into a dense result of (outer, elements, inner).
KERNEL(T* result, const T* windows, i64 count, i64 inner, i64 outer_stride, i64 inner_stride,
       i64 tap0, i64 tap1, i64 tap2, i64 position0, i64 position1, i64 position2,
       SPACE_PARAMETERS) {
  const Space space = SPACE;
  const Axis &a = space.axis[0], &b = space.axis[1], &c = space.axis[2];
  FOR_EACH(Index, i, count) {
    Index outer = i;
    const Index within = split_off(outer, Index(inner));
    const Index z = split_off(outer, c.extent), y = split_off(outer, b.extent);
    const Index x = split_off(outer, a.extent);
    const T* plane = windows + outer * outer_stride + within * inner_stride;
    Sum sum = 0;
    FOR_EACH_WINDOW(a, x, s, p) FOR_EACH_WINDOW(b, y, t, q) FOR_EACH_WINDOW(c, z, u, r) {
      const i64 taps = s * tap0 + t * tap1 + u * tap2;
      sum = add(sum, widen(plane[taps + p * position0 + q * position1 + r * position2]));
    }
    result[i] = convert<T>(sum);
  }
}
