// Unpacks a whole matrix. One thread takes one word.
KERNEL(T* result, MATRIX_POINTERS, i64 count, MATRIX_SIZES) {
  const Matrix w = MATRIX;
  FOR_EACH(Index, i, count) {
    Index row = i;
    const Index word = split_off(row, w.words());
    const Levels levels = w.levels(row / Index(block_rows), word);
    w.write(result + row * Index(columns), word, w.elements(row, word, levels));
  }
}
