// Direct convolution and its gradients, for what cuDNN does not take. One thread sums one element.
// x is (batch, channels, elements), w (filters, channels / groups, taps), and y (batch, filters,
// positions). COMPUTES names the result; `a` and `b` are the primitive's operands.
enum Result { conv, conv_input_gradient, conv_weight_gradient };

KERNEL(T* result, const T* a, const T* b, i64 count, i64 batch, i64 channels, i64 filters,
       i64 groups, SPACE_PARAMETERS) {
  const Space space = SPACE;
  const i64 elements = space.elements(), taps = space.taps(), positions = space.positions();
  const i64 group_channels = channels / groups, group_filters = filters / groups;
  FOR_EACH(i64, i, count) {
    Sum sum = 0;
    if (COMPUTES == conv) {
      const i64 filter = i / positions % filters, sample = i / positions / filters;
      const T* x = a + (sample * channels + filter / group_filters * group_channels) * elements;
      const T* w = b + filter * group_channels * taps;
      for (i64 tap = 0; tap < taps; ++tap) {
        const i64 element = space.element(i % positions, tap);
        for (i64 c = 0; element >= 0 && c < group_channels; ++c)
          sum += widen(x[c * elements + element]) * widen(w[c * taps + tap]);
      }
    } else if (COMPUTES == conv_input_gradient) {
      const i64 channel = i / elements % channels, sample = i / elements / channels;
      const i64 first_filter = channel / group_channels * group_filters;
      const T* y = a + (sample * filters + first_filter) * positions;
      const T* w = b + (first_filter * group_channels + channel % group_channels) * taps;
      for (i64 tap = 0; tap < taps; ++tap) {
        const i64 position = space.position(i % elements, tap);
        for (i64 f = 0; position >= 0 && f < group_filters; ++f)
          sum += widen(y[f * positions + position]) * widen(w[f * group_channels * taps + tap]);
      }
    } else {
      const i64 filter = i / taps / group_channels;
      const i64 channel = filter / group_filters * group_channels + i / taps % group_channels;
      const T* x = a + channel * elements;
      const T* y = b + filter * positions;
      for (i64 position = 0; position < positions; ++position) {
        const i64 element = space.element(position, i % taps);
        for (i64 n = 0; element >= 0 && n < batch; ++n)
          sum += widen(x[n * channels * elements + element]) *
                 widen(y[n * filters * positions + position]);
      }
    }
    result[i] = convert<T>(sum);
  }
}
