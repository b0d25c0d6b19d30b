// Philox4x64-10, word for word as NumPy draws it. A random stream is a key and a draw's number.

INLINE Vec<u64, 4> philox(const u64* stream, u64 block) {
  u64 key[2] = {stream[0], stream[1]};
  Vec<u64, 4> word = {{block + 1, 0, stream[2], stream[3]}};  // NumPy increments first.
  FOR_EACH_ELEMENT(round, 10) {
    const u64 m0 = 0xD2E7470EE14C6C93, m1 = 0xCA5A826395121157;
    word = {{__umul64hi(m1, word[2]) ^ word[1] ^ key[0], m1 * word[2],
             __umul64hi(m0, word[0]) ^ word[3] ^ key[1], m0 * word[0]}};
    key[0] += 0x9E3779B97F4A7C15;
    key[1] += 0xBB67AE8584CAA73B;
  }
  return word;
}

NOINLINE u64 random_word(const u64* stream, u64 place) {
  const Vec<u64, 4> words = philox(stream, place / 4);
  return place & 2 ? (place & 1 ? words[3] : words[2]) : (place & 1 ? words[1] : words[0]);
}

template <int W, class S> INLINE Vec<u64, W> draw(const u64* stream, i64 first, S stride) {
  if constexpr (W == 4 && same<S, FixedStride<1>>) {
    return philox(stream, u64(first) / 4);
  } else {
    Vec<u64, W> vec;
    FOR_EACH_ELEMENT(e, W) vec[e] = random_word(stream, first + e * stride);
    return vec;
  }
}
