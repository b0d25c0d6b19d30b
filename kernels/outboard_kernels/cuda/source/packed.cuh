// A packed matrix, as packing.py describes it. A thread unpacks one Word of codes at a time.
constexpr int CODES = 8 * sizeof(Word) / BITS;  // in a word
// A row may end within a word only if words are single bytes.
constexpr bool WHOLE_WORDS = sizeof(Word) > 1;

#ifdef CODEBOOK
const f32 codebook[] = {CODEBOOK};
#endif

// The scales and zero points of a word's codes, or just one of each if they share a block.
struct Levels {
  Vec<Real, WORD_IN_ONE_BLOCK ? 1 : CODES> scales, zero_points;
};

struct Matrix {
  const Word* codes;
  const Scale* scales;
  const ZeroPoint* zero_points;
  const i64* groups;
  i64 rows, columns, block_rows, block_columns, code_stride, scale_stride, zero_point_stride;
  i64 sign_bit, default_zero_point;

  INLINE Index words() const { return Index(columns + CODES - 1) / CODES; }
  INLINE bool has(Index column) const { return WHOLE_WORDS || column < Index(columns); }

  INLINE Real code(u32 word, int position) const {
#ifdef CODEBOOK
    return codebook[word >> (4 * (position ^ 1)) & 15];
#else
    return Real((word >> (BITS * position) & ((1 << BITS) - 1)) ^ u32(sign_bit));
#endif
  }

  template <class Z> INLINE Real zero_point(const Z* row, Index block) const {
    if constexpr (!HAS_ZERO_POINTS) return Real(int(default_zero_point + sign_bit));
    else if constexpr (same<Z, u8>) return code(row[block / (8 / BITS)], block % (8 / BITS));
    else return Real(widen(row[block])) + int(sign_bit);
  }

  INLINE Levels levels(Index block_row, Index word) const {
    Levels found;
    FOR_EACH_ELEMENT(e, (WORD_IN_ONE_BLOCK ? 1 : CODES)) {
      const Index column = has(word * CODES + e) ? word * CODES + e : 0;
      const Index block = HAS_GROUPS ? Index(groups[column]) : column / Index(block_columns);
      found.scales[e] = Real(widen(scales[block_row * Index(scale_stride) + block]));
      found.zero_points[e] = zero_point(zero_points + block_row * Index(zero_point_stride), block);
    }
    return found;
  }

  INLINE Vec<Real, CODES> elements(Index row, Index word, const Levels& levels) const {
    const u32 bits = codes[row * Index(code_stride) + word];
    Vec<Real, CODES> found;
    FOR_EACH_ELEMENT(e, CODES) found[e] = (code(bits, e) - levels.zero_points[e]) * levels.scales[e];
    return found;
  }

  // These two access a word's columns in a dense row that is as long as the matrix's.
  template <class E> INLINE Vec<Real, CODES> read(const E* row, Index word) const {
    Vec<E, CODES> stored = {};
    if constexpr (WHOLE_WORDS) stored = load<CODES>(row + word * CODES, adjacent);
    else FOR_EACH_ELEMENT(e, CODES) if (has(word * CODES + e)) stored[e] = row[word * CODES + e];
    Vec<Real, CODES> values;
    FOR_EACH_ELEMENT(e, CODES) values[e] = widen(stored[e]);
    return values;
  }

  template <class E> INLINE void write(E* row, Index word, Vec<Real, CODES> values) const {
    Vec<E, CODES> stored;
    FOR_EACH_ELEMENT(e, CODES) stored[e] = convert<E>(values[e]);
    if constexpr (WHOLE_WORDS) store<CODES>(row + word * CODES, adjacent, stored);
    else FOR_EACH_ELEMENT(e, CODES) if (has(word * CODES + e)) row[word * CODES + e] = stored[e];
  }
};

#define MATRIX_POINTERS \
  const Word *codes, const Scale *scales, const ZeroPoint *zero_points, const i64 *groups
#define MATRIX_SIZES                                                                           \
  i64 rows, i64 columns, i64 block_rows, i64 block_columns, i64 code_stride, i64 scale_stride, \
      i64 zero_point_stride, i64 sign_bit, i64 default_zero_point
#define MATRIX                                                                                \
  {codes, scales, zero_points, groups, rows, columns, block_rows, block_columns, code_stride, \
   scale_stride, zero_point_stride, sign_bit, default_zero_point}
