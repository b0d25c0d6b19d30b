// Computes some elements of a result of attention or of its gradient in the plainest way, to check a
// cuDNN engine. `rows` is filled as in convolution_sample.cu. Weights come from the log-sum-exp in
// memory, so that result is checked by whether a query's weights add up to 1.
enum Result { OUT, LOG_SUMS, DQ, DK, DV };

#define STRIDES(x) i64 x##0, i64 x##1, i64 x##2
#define ROW(x, head, position) (x + n * x##0 + (head) * x##1 + (position) * x##2)

KERNEL(f64* rows, const i64* picks, const f32* log_sums, const T* q, const T* k, const T* v,
       const T* out, const T* g, const T* target, i64 count, i64 lanes, i64 result, i64 heads,
       i64 groups, i64 queries, i64 keys, i64 width, i64 value_width, i64 lowest, i64 highest,
       i64 scale_bits, STRIDES(q), STRIDES(k), STRIDES(v), STRIDES(out), STRIDES(g),
       STRIDES(target)) {
  const f64 scale = from_bits<f64>(scale_bits);
  const auto dot = [](const T* a, const T* b, i64 length) {
    f64 sum = 0;
    for (i64 c = 0; c < length; ++c) sum += f64(widen(a[c])) * widen(b[c]);
    return sum;
  };
  const bool of_key = result == DK || result == DV;
  const i64 shared = heads / groups;
  const i64 columns = result == LOG_SUMS ? 1 : result == OUT || result == DV ? value_width : width;

  FOR_EACH(i64, thread, count) {
    i64 n = picks[thread / lanes];
    const i64 lane = thread % lanes, column = split_off(n, columns);
    const i64 position = split_off(n, of_key ? keys : queries);
    const i64 plane = split_off(n, of_key ? groups : heads);
    f64 sum = 0;
    for (i64 term = lane; term < (of_key ? shared * queries : keys); term += lanes) {
      const i64 head = of_key ? plane * shared + term / queries : plane, group = head / shared;
      const i64 i = of_key ? term % queries : position, j = of_key ? position : term;
      if (j - i < lowest || j - i > highest) continue;
      const T *query = ROW(q, head, i), *key = ROW(k, group, j), *value = ROW(v, group, j);
      const T* seed = ROW(g, head, i);
      f64 x = exp(scale * dot(query, key, width) - log_sums[(n * heads + head) * queries + i]);
      if (result == DQ || result == DK)
        x *= scale * (dot(seed, value, value_width) - dot(seed, ROW(out, head, i), value_width));
      const T* factors = result == OUT ? value : result == DQ ? key : result == DK ? query : seed;
      sum += result == LOG_SUMS ? x : x * widen(factors[column]);
    }
    f64* row = rows + thread / lanes * (lanes + 1);
    row[lane] = sum;
    if (lane == 0) row[lanes] = result == LOG_SUMS ? 1 : widen(ROW(target, plane, position)[column]);
  }
}
