// The target is (outer, length, inner), and the updates (outer, picks, inner). Updates for one place
// are equal, so it does not matter which thread writes last.
KERNEL(T* target, const T* updates, const i64* indices, i64 count, i64 length, i64 picks,
       i64 inner) {
  FOR_EACH(i64, i, count) {
    const i64 row = i / inner;
    target[(row / picks * length + indices[row % picks]) * inner + i % inner] = updates[i];
  }
}
