// Element types and arithmetic, with NumPy's results. It includes no header, so that it compiles
// quickly and wherever NVRTC does. Every kernel parameter is a pointer or an i64.

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

constexpr int THREADS = 256;

#define INLINE __forceinline__
// Long functions are not inlined, since that makes kernels slow to compile. With several inlined
// 64-bit divisions under conditions, NVRTC 13 never finishes.
#define NOINLINE __noinline__ inline
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS) kernel
#define FOR_EACH(Index, i, count)                                                \
  for (Index i = (Index)blockIdx.x * blockDim.x + threadIdx.x; i < (Index)count; \
       i += (Index)gridDim.x * blockDim.x)

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_float = same<T, f32> || same<T, f64>;
template <class T> constexpr bool is_signed = T(-1) < T(0);

template <class To, class From> INLINE To bit_cast(From x) {
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}

#ifdef __CUDA_ARCH__
INLINE f32 from_half(u16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE u16 to_half(f32 x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE u16 to_half(f64 x) { u16 y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(x)); return y; }
INLINE u64 nanoseconds() { u64 t; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t)); return t; }
#endif

template <class T> INLINE T from_bits(i64 bits) { return bit_cast<T>(bits); }

// Converts a stored element to the type that it is computed in.
template <class T> INLINE T widen(T x) { return x; }
INLINE f32 widen(f16 x) { return from_half(x.bits); }
INLINE f32 widen(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }

template <class T> INLINE T highest() {
  if constexpr (is_float<T>) return bit_cast<f32>(0x7f800000u);
  else return T(~u64(0) >> (64 - 8 * sizeof(T) + is_signed<T>));
}

template <class T> INLINE T lowest() {
  if constexpr (is_float<T>) return -highest<T>();
  else return is_signed<T> ? T(-i64(highest<T>()) - 1) : T(0);
}

// Converts a computed value to a stored element. Floats saturate an integer, and NaN becomes 0.
template <class T, class From> INLINE T convert(From x) {
  if constexpr (same<T, f16>) {
    if constexpr (same<From, f64>) return {to_half(x)};
    else return {to_half(f32(x))};
  } else if constexpr (same<T, bf16>) {
    const u32 bits = bit_cast<u32>(f32(x));
    return {x != x ? u16(0x7fc0) : u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (is_float<From> && !is_float<T> && !same<T, bool>) {
    if (x != x) return 0;
    return x >= From(highest<T>()) ? highest<T>() : x <= From(lowest<T>()) ? lowest<T>() : T(x);
  } else {
    return T(x);
  }
}

// Integers wrap around, which C++ promises only of unsigned ones.
#define WRAPPING(name, op)                     \
  template <class T> INLINE T name(T a, T b) { \
    if constexpr (is_float<T>) return a op b;  \
    else return T(u64(a) op u64(b));           \
  }
WRAPPING(add, +)
WRAPPING(subtract, -)
WRAPPING(multiply, *)

template <class T> INLINE T negative(T x) {
  if constexpr (is_float<T>) return -x;
  else return T(0 - u64(x));
}

template <class T> INLINE T absolute(T x) {
  if constexpr (is_float<T>) return fabs(x);
  else return x < T(0) ? negative(x) : x;
}

template <class T> INLINE T invert(T x) {
  if constexpr (same<T, bool>) return !x;
  else return ~x;
}

template <class T> INLINE T sign(T x) { return x != x ? x : T((x > T(0)) - (x < T(0))); }
template <class T> INLINE T relu(T x) { return x < T(0) ? T(0) : x; }
template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }

template <class T> INLINE T subtract_peak(T x, T peak) {
  return x == lowest<T>() ? x : x == peak ? T(0) : x - peak;
}

// Each of these contains a long range reduction for large angles. Inlined, that would take NVRTC a
// quarter of a second for every use.
template <class T> NOINLINE T sine(T x) { return sin(x); }
template <class T> NOINLINE T cosine(T x) { return cos(x); }
template <class T> NOINLINE T tangent(T x) { return tan(x); }

template <class T> INLINE T left_shift(T x, T n) {
  return u64(n) < 8 * sizeof(T) ? T(u64(x) << n) : T(0);
}

template <class T> INLINE T right_shift(T x, T n) {
  return u64(n) < 8 * sizeof(T) ? T(x >> n) : T(x < T(0) ? -1 : 0);
}

// The remainder with the dividend's sign. Dividing an integer by 0 gives 0.
template <class T> NOINLINE T truncated_remainder(T a, T b) {
  if constexpr (is_float<T>) return fmod(a, b);
  else return b == 0 || (is_signed<T> && b == T(-1)) ? T(0) : T(a % b);
}

// The remainder with the divisor's sign.
template <class T> INLINE T floored_remainder(T a, T b) {
  const T rest = truncated_remainder(a, b);
  return rest != 0 && (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

template <class T> NOINLINE T floor_divide(T a, T b) {
  const T rest = truncated_remainder(a, b);
  const bool rounded_up = rest != 0 && (rest < T(0)) != (b < T(0));
  if constexpr (is_float<T>) return b == 0 ? a / b : rint((a - rest) / b) - rounded_up;
  else return b == 0 ? T(0) : is_signed<T> && b == T(-1) ? negative(a) : T(a / b - rounded_up);
}

template <class T> NOINLINE T any_power(T base, T exponent) {
  if constexpr (is_float<T>) {
    return pow(base, exponent);
  } else {
    T result = 1;
    for (u64 bits = exponent; bits; bits >>= 1, base = multiply(base, base))
      if (bits & 1) result = multiply(result, base);
    return result;
  }
}

template <class T> INLINE T power(T base, T exponent) {
  return exponent == 2 ? multiply(base, base) : exponent == 1 ? base : any_power(base, exponent);
}

// A failed guard leaves its number and the offending element in `status`. It yields 0, so that
// a bad index stays harmless until the host reads the status.
template <class T> INLINE T guard(T x, bool valid, u64* status, i64 number) {
  if (valid) return x;
  if (atomicCAS(status, u64(0), u64(number)) == 0) {
    if constexpr (is_float<T>) status[1] = bit_cast<u64>(f64(x));
    else status[1] = u64(x);
  }
  return T(0);
}
