// Sliding windows over three spatial axes. Fewer axes are given as axes of extent 1.

struct Axis {
  Index extent, size, positions, stride, padding, dilation;

  // The element that a tap of the window at `position` covers, or -1 in the padding.
  INLINE Index element(Index position, Index tap) const {
    const Index index = position * stride + tap * dilation - padding;
    return index >= 0 && index < extent ? index : -1;
  }

  // The position of the window that covers `element` with this tap, or -1 if none does.
  INLINE Index position(Index element, Index tap) const {
    const Index start = element + padding - tap * dilation;
    return start >= 0 && start % stride == 0 && start / stride < positions ? start / stride : -1;
  }
};

// Loops over the taps that cover an element, with their windows' positions. Without dilation, only
// taps a stride apart can cover it, so the others are skipped.
#define FOR_EACH_WINDOW(axis, element, tap, at)                                         \
  for (Index tap = axis.dilation == 1 ? (element + axis.padding) % axis.stride : 0, at; \
       tap < axis.size; tap += axis.dilation == 1 ? axis.stride : 1)                    \
    if ((at = axis.position(element, tap)) >= 0)

// Each function takes and returns row-major indices over the three axes.
struct Space {
  Axis axis[3];

  INLINE Index elements() const { return axis[0].extent * axis[1].extent * axis[2].extent; }
  INLINE Index taps() const { return axis[0].size * axis[1].size * axis[2].size; }
  INLINE Index positions() const { return axis[0].positions * axis[1].positions * axis[2].positions; }

  INLINE Index element(Index position, Index tap) const {
    Index result = 0, scale = 1;
    for (int k = 2; k >= 0; --k) {
      const Index index = axis[k].element(position % axis[k].positions, tap % axis[k].size);
      if (index < 0) return -1;
      result += index * scale;
      scale *= axis[k].extent;
      position /= axis[k].positions;
      tap /= axis[k].size;
    }
    return result;
  }

  INLINE Index position(Index element, Index tap) const {
    Index result = 0, scale = 1;
    for (int k = 2; k >= 0; --k) {
      const Index index = axis[k].position(element % axis[k].extent, tap % axis[k].size);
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
#define AXIS(k) \
  {Index(e##k), Index(s##k), Index(p##k), Index(stride##k), Index(pad##k), Index(d##k)}
#define SPACE_PARAMETERS AXIS_PARAMETERS(0), AXIS_PARAMETERS(1), AXIS_PARAMETERS(2)
#define SPACE Space{{AXIS(0), AXIS(1), AXIS(2)}}
