// The windows are (taps, planes, positions), and the result (planes, elements).
KERNEL(T* result, const T* windows, i64 count, i64 planes, SPACE_PARAMETERS) {
  const Space space = SPACE;
  FOR_EACH(i64, i, count) {
    const i64 plane = i / space.elements();
    Sum sum = 0;
    for (i64 tap = 0; tap < space.taps(); ++tap) {
      const i64 position = space.position(i % space.elements(), tap);
      if (position >= 0)
        sum = add(sum, widen(windows[(tap * planes + plane) * space.positions() + position]));
    }
    result[i] = convert<T>(sum);
  }
}
