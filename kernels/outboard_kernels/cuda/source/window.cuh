// Sliding windows over three spatial axes. Fewer axes are given as axes of extent 1.

struct Axis {
  i64 extent, size, positions, stride, padding, dilation;

  // The element that a tap of the window at `position` covers, or -1 in the padding.
  INLINE i64 element(i64 position, i64 tap) const {
    const i64 index = position * stride + tap * dilation - padding;
    return index >= 0 && index < extent ? index : -1;
  }

  // The position of the window that covers `element` with this tap, or -1 if none does.
  INLINE i64 position(i64 element, i64 tap) const {
    const i64 start = element + padding - tap * dilation;
    return start >= 0 && start % stride == 0 && start / stride < positions ? start / stride : -1;
  }
};

// Each function takes and gives row-major indices over the three axes.
struct Space {
  Axis axis[3];

  INLINE i64 elements() const { return axis[0].extent * axis[1].extent * axis[2].extent; }
  INLINE i64 taps() const { return axis[0].size * axis[1].size * axis[2].size; }
  INLINE i64 positions() const { return axis[0].positions * axis[1].positions * axis[2].positions; }

  INLINE i64 element(i64 position, i64 tap) const {
    i64 result = 0, scale = 1;
    for (int k = 2; k >= 0; --k) {
      const i64 index = axis[k].element(position % axis[k].positions, tap % axis[k].size);
      if (index < 0) return -1;
      result += index * scale;
      scale *= axis[k].extent;
      position /= axis[k].positions;
      tap /= axis[k].size;
    }
    return result;
  }

  INLINE i64 position(i64 element, i64 tap) const {
    i64 result = 0, scale = 1;
    for (int k = 2; k >= 0; --k) {
      const i64 index = axis[k].position(element % axis[k].extent, tap % axis[k].size);
      if (index < 0) return -1;
      result += index * scale;
      scale *= axis[k].positions;
      element /= axis[k].extent;
      tap /= axis[k].size;
    }
    return result;
  }
};

#define AXIS_PARAMETERS(k) i64 e##k, i64 s##k, i64 p##k, i64 stride##k, i64 pad##k, i64 d##k
#define AXIS(k) {e##k, s##k, p##k, stride##k, pad##k, d##k}
#define SPACE_PARAMETERS AXIS_PARAMETERS(0), AXIS_PARAMETERS(1), AXIS_PARAMETERS(2)
#define SPACE Space{{AXIS(0), AXIS(1), AXIS(2)}}
