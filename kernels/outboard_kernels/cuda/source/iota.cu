KERNEL(T* result, i64 count) {
  FOR_EACH(i64, i, count) result[i] = convert<T>(i);
}
