// What CUDA gives a kernel, for a host compiler. harness.cpp runs the threads.

struct Dim { unsigned x, y; };
extern Dim threadIdx, blockIdx, blockDim, gridDim;

#define __global__
#define __device__
#define __shared__ static  // blocks run one at a time

void __syncthreads();
void exchange_in_warp(void* value, unsigned size, unsigned mask, int lanes);

template <class V> V __shfl_xor_sync(unsigned mask, V value, int lanes) {
  exchange_in_warp(&value, sizeof value, mask, lanes);
  return value;
}

// <cmath> would take longer to parse than the kernels take to compile.
#define UNARY(name) \
  static float name(float x) { return __builtin_##name##f(x); } \
  static double name(double x) { return __builtin_##name(x); }
UNARY(erf) UNARY(exp) UNARY(fabs) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(tanh)
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static float pow(float x, float y) { return __builtin_powf(x, y); }
static double pow(double x, double y) { return __builtin_pow(x, y); }

// The compiler reports each parameter's type, so that Python can check what it is given.
template <class V> constexpr char code = '?';
template <> constexpr char code<float> = 'f';
template <> constexpr char code<double> = 'd';
template <> constexpr char code<long long> = 'q';
template <class V> constexpr char access = '=';
template <class V> constexpr char access<V*> = 'w';
template <class V> constexpr char access<const V*> = 'r';
template <class V> constexpr char code<V*> = code<V>;
template <class V> constexpr char code<const V*> = code<V>;

template <class... V> const char* describe(void (*)(V...)) {
  static char text[2 * sizeof...(V) + 1];
  int n = 0;
  ((text[n++] = access<V>, text[n++] = code<V>), ...);
  return text;
}

// As in cuLaunchKernel, each argument is read through a pointer to it.
template <class... V> void call(void (*kernel)(V...), void** arguments) {
  struct Call { Call(void (*f)(V...), V... values) { f(values...); } };
  Call{kernel, *static_cast<V*>(*arguments++)...};  // braces fix the order
}

#define EXPORT(kernel) \
  extern "C" const char* kernel##_parameters() { return describe(kernel); } \
  extern "C" void kernel##_thread(void** arguments) { call(kernel, arguments); }
