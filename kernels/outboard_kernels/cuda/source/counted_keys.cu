// Mends a dense product of attention's weights and values. A key past its example's length has the
// weight 0, but a NaN or an infinity in its value still makes the sum NaN. So each sum that is NaN
// is made again, over only the keys that count.
KERNEL(T* result, const T* weights, const T* values, const i64* lengths, i64 count, i64 groups,
       i64 rows, i64 width, i64 first_key, i64 keys, i64 w0, i64 w1, i64 w2, i64 w3, i64 v0, i64 v1,
       i64 v2, i64 v3) {
  FOR_EACH(i64, i, count) {
    if (const Sum found = widen(result[i]); found != found) {
      i64 example = i;
      const i64 column = split_off(example, width), row = split_off(example, rows);
      const i64 group = split_off(example, groups);
      const T* w = weights + example * w0 + group * w1 + row * w2;
      const T* v = values + example * v0 + group * v1 + column * v3;
      const i64 length = lengths[example];
      Sum sum = 0;
      for (i64 key = 0; key < keys && first_key + key < length; ++key)
        sum = fma(widen(w[key * w3]), widen(v[key * v2]), sum);
      result[i] = convert<T>(sum);
    }
  }
}
