// Starts every source, after T (float or double), Index, THREADS and the source's own constants.

#define KERNEL extern "C" __global__ void

using In = const T* __restrict__;
using Out = T* __restrict__;
using Ids = const Index* __restrict__;

#define LOWEST T(__uint_as_float(0xff800000))  // -infinity; NVRTC has no <cmath> to name it

__device__ inline Index thread_index() { return Index(blockIdx.x) * THREADS + threadIdx.x; }
__device__ inline Index lesser(Index a, Index b) { return a < b ? a : b; }
__device__ inline Index greater(Index a, Index b) { return a > b ? a : b; }
__device__ inline T plus(T a, T b) { return a + b; }
__device__ inline T maximum(T a, T b) { return a > b || a != a ? a : b; }  // keeps a NaN

// Kahan's sum, for a thread that may add thousands of terms.
struct Sum {
  T total = 0, excess = 0;

  __device__ void add(T term) {
    T corrected = term - excess, grown = total + corrected;
    excess = grown - grown == 0 ? (grown - total) - corrected : 0;  // not of an infinity
    total = grown;
  }
};

// Takes the last coordinate off a flat index. 32-bit division is much the cheaper.
template <Index SIZE> __device__ inline Index peel(Index& flat) {
  Index whole = flat;
  flat = (whole | SIZE) >> 32 ? whole / SIZE : unsigned(whole) / unsigned(lesser(SIZE, ~0u));
  return whole - flat * SIZE;
}

// Joins the values of threads whose numbers differ only in the bits from LOW up to, but without,
// HIGH, and gives each of them the result. Every thread of the block must call it.
template <int LOW, int HIGH, class V, class Join> __device__ inline V combine(V value, Join join) {
  __shared__ V offered[THREADS];
#pragma unroll
  for (int bit = LOW; bit < HIGH; bit *= 2) {
    if (bit < 32) {
      value = join(value, __shfl_xor_sync(~0u, value, bit));
    } else {
      offered[threadIdx.x] = value;
      __syncthreads();
      value = join(value, offered[threadIdx.x ^ bit]);
      __syncthreads();
    }
  }
  return value;
}
