// X is seen as [batch, CHANNELS, INNER]. Channel c's window runs from c - BEFORE to c + AFTER.

template <Index BACK, Index AHEAD, class Term> __device__ inline T window_sum(Index i, Term term) {
  Index rest = i;
  peel<INNER>(rest);
  Index channel = peel<CHANNELS>(rest);
  T sum = 0;
  for (Index shift = -BACK; shift <= AHEAD; shift++)
    if (0 <= channel + shift && channel + shift < CHANNELS) sum += term(i + shift * INNER);
  return sum;
}

__device__ inline T base_at(Index i, In x, T scale) {
  return 1 + scale * window_sum<BEFORE, AFTER>(i, [=](Index k) { return x[k] * x[k]; });
}

KERNEL response_norm(Index count, Out y, In x, double scale, double power) {
  Index i = thread_index();
  if (i < count) y[i] = x[i] * pow(base_at(i, x, scale), T(-power));
}

// The gradient takes two launches, so that each element's power is taken once.
KERNEL response_norm_terms(Index count, Out direct, Out terms, In x, In dy, double scale,
                           double power) {
  Index i = thread_index();
  if (i >= count) return;
  T base = base_at(i, x, scale), own = dy[i] * pow(base, T(-power));
  direct[i] = own;
  terms[i] = own * x[i] / base;
}

// dx holds `direct` on entry. The windows that hold a channel mirror its own.
KERNEL response_norm_grad(Index count, Out dx, In terms, In x, double factor) {
  Index i = thread_index();
  if (i >= count) return;
  T sum = window_sum<AFTER, BEFORE>(i, [=](Index k) { return terms[k]; });
  dx[i] = response_norm_dx(x[i], dx[i], sum, factor);
}
