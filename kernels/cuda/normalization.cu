// The variance is summed about the mean, in a second pass, so that it does not cancel. RMS norm takes
// the mean to be zero.
struct Moments {
  T mean, inverse_deviation;

  __device__ Moments(Row row, In x, T epsilon) {
    T centre = mean = CENTRED ? row.sum([=](Index i) { return x[i]; }) / WIDTH : 0;
    T variance = row.sum([=](Index i) { return (x[i] - centre) * (x[i] - centre); }) / WIDTH;
    inverse_deviation = 1 / sqrt(variance + epsilon);
  }

  __device__ T normal(T value) const { return (value - mean) * inverse_deviation; }
};

// scale and bias may be null.
KERNEL layer_norm(Index rows, In x, In scale, In bias, Out y, double epsilon) {
  Row row(rows);
  Moments moments(row, x, epsilon);
  row.each([=](Index i) {
    Index column = i - row.number * WIDTH;
    y[i] = moments.normal(x[i]) * (scale ? scale[column] : 1) + (bias ? bias[column] : 0);
  });
}

// The scale's gradient is the sum of `dscale_terms` over the rows. Either output may be null.
KERNEL layer_norm_grad(Index rows, In x, In scale, In dy, Out dx, Out dscale_terms,
                       double epsilon) {
  Row row(rows);
  Moments moments(row, x, epsilon);
  auto dnormal = [=](Index i) { return scale ? dy[i] * scale[i - row.number * WIDTH] : dy[i]; };
  T offset = CENTRED ? row.sum(dnormal) / WIDTH : 0;
  T slope = row.sum([=](Index i) { return dnormal(i) * moments.normal(x[i]); }) / WIDTH;
  row.each([=](Index i) {
    T normal = moments.normal(x[i]);
    if (dx) dx[i] = (dnormal(i) - offset - normal * slope) * moments.inverse_deviation;
    if (dscale_terms) dscale_terms[i] = dy[i] * normal;
  });
}
