// Running sums along the middle axis of (outer, length, inner), one thread to a chunk. Without
// WRITES_RUNNING_SUMS, the result has only each chunk's total; the running sums of those totals
// are then the `carries` that chunks start from.
KERNEL(Result* result, const T* x, const Sum* carries, i64 count, i64 length, i64 inner,
       i64 chunk_length, i64 chunks) {
  FOR_EACH(i64, i, count) {
    const i64 chunk = i / inner % chunks;
    const i64 base = i / inner / chunks * length * inner + i % inner;
    const i64 end = minimum(length, (chunk + 1) * chunk_length);
    const Sum carry = WRITES_RUNNING_SUMS && chunk > 0 ? carries[i - inner] : Sum(0);
    Sum sum = 0;  // kept apart from the carry, which would swallow small terms
    for (i64 k = chunk * chunk_length; k < end; ++k) {
      sum = add(sum, widen(x[base + k * inner]));
      if (WRITES_RUNNING_SUMS) result[base + k * inner] = convert<Result>(add(carry, sum));
    }
    if (!WRITES_RUNNING_SUMS) result[i] = convert<Result>(sum);
  }
}
