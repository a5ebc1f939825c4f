// Sums over a tensor seen as [outer, CHANNELS, INNER], one sum for each channel.
//
// A block takes LANES neighbouring channels (blockIdx.x) and a part of their terms (blockIdx.y).
// Parts are added by a second launch, so there are no atomics and a sum always has the same order.

// Writes sums[part, channel]. `term` gets the flat index, the outer index and the channel.
template <Index RUN, class Term> __device__ void sum_by_channel(Index terms, Out sums, Term term) {
  constexpr Index WORKERS = THREADS / LANES;
  Index channel = blockIdx.x * LANES + threadIdx.x % LANES;
  Sum own;
  if (channel < CHANNELS) {
    Index worker = blockIdx.y * WORKERS + threadIdx.x / LANES;
#pragma unroll 4
    for (Index k = worker; k < terms; k += gridDim.y * WORKERS) {
      Index outer = k, inner = peel<RUN>(outer);
      own.add(term((outer * CHANNELS + channel) * RUN + inner, outer, channel));
    }
  }
  T sum = combine<LANES, THREADS>(own.total, plus);
  if (threadIdx.x < LANES && channel < CHANNELS) sums[blockIdx.y * CHANNELS + channel] = sum;
}

KERNEL sum_parts(Index count, Out sums, In parts) {
  sum_by_channel<1>(count, sums, [=](Index i, Index, Index) { return parts[i]; });
}

KERNEL scaled_sums(Index terms, Out sums, In x, double factor) {
  T scale = factor;
  sum_by_channel<INNER>(terms, sums, [=](Index i, Index, Index) { return scale * x[i]; });
}
