// One round of a bitonic network on indices along the middle axis of (outer, length, inner).
// Every exchange moves the lesser key forward, so missing partners can simply be skipped.
KERNEL(i64* order, const T* keys, i64 count, i64 length, i64 inner, i64 partner_mask) {
  FOR_EACH(i64, i, count) {
    const i64 position = i / inner % length, partner = position ^ partner_mask;
    if (partner <= position || partner >= length) continue;
    const i64 base = i - position * inner, j = base + partner * inner;
    const i64 first = order[i], second = order[j];
    const auto a = widen(keys[base + first * inner]), b = widen(keys[base + second * inner]);
    const bool tied = a == b || (a != a && b != b);
    if (tied ? second < first : b < a || a != a) {  // stable, with NaN last
      order[i] = second;
      order[j] = first;
    }
  }
}
