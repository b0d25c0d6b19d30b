// Computes some elements of a convolution or of one of its gradients in the plainest way, to check
// a cuDNN engine. A sample has `lanes` threads, each of which sums a share of its terms. Its row of
// `rows` gets those sums, and last the element that the engine wrote.
// `result` says which of x, w and y is the result: 0, 1 or 2.
KERNEL(f64* rows, const i64* picks, const T* x, const T* w, const T* y, i64 count, i64 lanes,
       i64 result, i64 channels_last, i64 batch, i64 channels, i64 filters, i64 groups,
       SPACE_PARAMETERS) {
  const Space space = SPACE;
  const i64 elements = space.elements(), taps = space.taps(), positions = space.positions();
  const i64 group_channels = channels / groups, group_filters = filters / groups;
  // The element (outer, middle, inner) of a tensor whose last two extents are given.
  const auto read = [&](const T* tensor, i64 outer, i64 middle, i64 inner, i64 middles, i64 inners) {
    const i64 within = channels_last ? inner * middles + middle : middle * inners + inner;
    return f64(widen(tensor[outer * middles * inners + within]));
  };
  const auto read_x = [&](i64 n, i64 c, i64 at) { return read(x, n, c, at, channels, elements); };
  const auto read_w = [&](i64 f, i64 c, i64 at) { return read(w, f, c, at, group_channels, taps); };
  const auto read_y = [&](i64 n, i64 f, i64 at) { return read(y, n, f, at, filters, positions); };

  FOR_EACH(i64, i, count) {
    const i64 lane = i % lanes, pick = picks[i / lanes];
    f64 sum = 0, written;
    if (result == 0) {
      const i64 element = pick % elements, c = pick / elements % channels;
      const i64 n = pick / elements / channels;
      for (i64 term = lane; term < group_filters * taps; term += lanes) {
        const i64 f = c / group_channels * group_filters + term / taps, tap = term % taps;
        const i64 position = space.position(element, tap);
        if (position >= 0) sum += read_y(n, f, position) * read_w(f, c % group_channels, tap);
      }
      written = read_x(n, c, element);
    } else if (result == 1) {
      const i64 tap = pick % taps, c = pick / taps % group_channels, f = pick / taps / group_channels;
      for (i64 term = lane; term < batch * positions; term += lanes) {
        const i64 n = term / positions, position = term % positions;
        const i64 element = space.element(position, tap);
        if (element >= 0)
          sum += read_x(n, f / group_filters * group_channels + c, element) * read_y(n, f, position);
      }
      written = read_w(f, c, tap);
    } else {
      const i64 position = pick % positions, f = pick / positions % filters;
      const i64 n = pick / positions / filters;
      for (i64 term = lane; term < group_channels * taps; term += lanes) {
        const i64 c = term / taps, tap = term % taps, element = space.element(position, tap);
        if (element >= 0)
          sum += read_x(n, f / group_filters * group_channels + c, element) * read_w(f, c, tap);
      }
      written = read_y(n, f, position);
    }
    f64* row = rows + i / lanes * (lanes + 1);
    row[lane] = sum;
    if (lane == 0) row[lanes] = written;
  }
}
