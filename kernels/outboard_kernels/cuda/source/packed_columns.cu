// Multiplies x, which has a few rows, by a packed matrix. A thread follows one word's columns down
// one chunk of the rows, and the result is (chunks, samples, columns), still to be summed.
KERNEL(Real* result, const T* x, MATRIX_POINTERS, i64 count, i64 samples, i64 chunk_rows,
       MATRIX_SIZES) {
  const Matrix w = MATRIX;
  FOR_EACH(Index, i, count) {
    Index chunk = i;
    const Index word = split_off(chunk, w.words()), sample = split_off(chunk, Index(samples));
    const Index end = Index(minimum(rows, (chunk + 1) * chunk_rows));
    Vec<Real, CODES> sums = {};
    for (Index row = chunk * Index(chunk_rows); row < end;) {
      const Index block_row = row / Index(block_rows);
      const Index block_end = minimum(end, (block_row + 1) * Index(block_rows));
      const Levels levels = w.levels(block_row, word);
      _Pragma("unroll 4") for (; row < block_end; ++row) {
        const auto elements = w.elements(row, word, levels);
        const Real factor = widen(x[sample * Index(rows) + row]);
        FOR_EACH_ELEMENT(e, CODES) sums[e] = fma(factor, elements[e], sums[e]);
      }
    }
    w.write(result + (chunk * samples + sample) * columns, word, sums);
  }
}
