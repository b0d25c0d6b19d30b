// Picks along the middle axis: x is (outer, length, inner), and the result (outer, picks, inner).
KERNEL(T* result, const T* x, const i64* indices, i64 count, i64 length, i64 picks, i64 inner) {
  FOR_EACH(i64, i, count) {
    const i64 row = i / inner;
    result[i] = x[(row / picks * length + indices[row % picks]) * inner + i % inner];
  }
}
