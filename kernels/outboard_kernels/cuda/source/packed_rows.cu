// Multiplies x, which has a few rows, by the transpose of a packed matrix. A warp sums one element
// of the result, and its lanes read adjacent words. `count` fills whole blocks.
KERNEL(T* result, const T* x, MATRIX_POINTERS, i64 count, i64 samples, MATRIX_SIZES) {
  const Matrix w = MATRIX;
  FOR_EACH(i64, i, count) {
    Index row = Index(i / 32);
    const Index sample = split_off(row, Index(samples)), lane = Index(i % 32);
    const Index block_row = row / Index(block_rows), words = row < rows ? w.words() : 0;
    Accumulator<Add<Real>, 1> sum;
    _Pragma("unroll 4") for (Index word = lane; word < words; word += 32) {
      const auto elements = w.elements(row, word, w.levels(block_row, word));
      const auto factors = w.read(x + sample * Index(columns), word);
      FOR_EACH_ELEMENT(e, CODES) sum.parts[0] = fma(factors[e], elements[e], sum.parts[0]);
    }
    _Pragma("unroll") for (int bit = 1; bit < 32; bit *= 2) sum.exchange(bit);
    if (lane == 0 && row < rows) result[sample * rows + row] = convert<T>(sum.parts[0]);
  }
}
