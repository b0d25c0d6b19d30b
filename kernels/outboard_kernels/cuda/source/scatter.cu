// The target is (outer, length, inner), and the updates (outer, picks, inner). Word is the
// unsigned integer as wide as T.
template <class Element> INLINE void combine_atomically(Element* address, Element update) {
#if SETS  // The other branches do not compile for a Word of one byte, even if they are discarded.
  *address = update;  // Updates for one place are equal, so any thread may write last.
#else
  if constexpr (ADDS && is_float<Element>) {
    atomicAdd(address, update);
  } else if constexpr (ADDS) {
    if (update != 0) atomicAdd((Word*)address, Word(update));
  } else {
    Word seen = *(Word*)address, expected;
    do {
      expected = seen;
      const Word combined = bit_cast<Word>(COMBINE(bit_cast<Element>(expected), update));
      seen = atomicCAS((Word*)address, expected, combined);
    } while (seen != expected);
  }
#endif
}

KERNEL(T* target, const T* updates, const i64* indices, i64 count, i64 length, i64 picks,
       i64 inner) {
  FOR_EACH(i64, i, count) {
    const i64 row = i / inner;
    const i64 place = (row / picks * length + indices[row % picks]) * inner + i % inner;
    combine_atomically(target + place, updates[i]);
  }
}
