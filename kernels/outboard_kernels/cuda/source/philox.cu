// Philox4x64-10, word for word as NumPy draws it. The stream is a key and a draw's number.
KERNEL(u64* result, const u64* stream, i64 blocks, i64 count) {
  FOR_EACH(i64, block, blocks) {
    u64 key[2] = {stream[0], stream[1]};
    u64 word[4] = {u64(block) + 1, 0, stream[2], stream[3]};  // NumPy counts before it draws
    for (int round = 0; round < 10; ++round) {
      const u64 m0 = 0xD2E7470EE14C6C93, m1 = 0xCA5A826395121157;
      const u64 high0 = __umul64hi(m0, word[0]), low0 = m0 * word[0];
      const u64 high1 = __umul64hi(m1, word[2]), low1 = m1 * word[2];
      word[0] = high1 ^ word[1] ^ key[0];
      word[1] = low1;
      word[2] = high0 ^ word[3] ^ key[1];
      word[3] = low0;
      key[0] += 0x9E3779B97F4A7C15;
      key[1] += 0xBB67AE8584CAA73B;
    }
    for (int k = 0; k < 4; ++k)
      if (4 * block + k < count) result[4 * block + k] = word[k];
  }
}
