// Fills a tensor with numbers between -0.5 and 0.5, which use all the bits that T has.
KERNEL(T* x, i64 count, i64 seed) {
  FOR_EACH(i64, i, count) {
    u64 bits = (u64(i) + (u64(seed) << 48) + 1) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9ull;
    bits = (bits ^ bits >> 29) * 0x94d049bb133111ebull;
    x[i] = convert<T>(f32(bits >> 40) / (1 << 24) - 0.5f);
  }
}
