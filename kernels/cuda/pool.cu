// The gradients gather from the windows that cover a pixel, so overlaps need no atomics.

// `visit` gets each pixel's index in its image, in reading order.
template <class Visit> __device__ inline void each_pixel(Index py, Index px, Visit visit) {
  for (Index y = Y::first_pixel(py); y < Y::end_pixel(py); y++)
    for (Index x = X::first_pixel(px); x < X::end_pixel(px); x++) visit(y * IMAGE_X + x);
}

__device__ inline T area(Index py, Index px) {
  return T((Y::end_pixel(py) - Y::first_pixel(py)) * (X::end_pixel(px) - X::first_pixel(px)));
}

KERNEL pool(Index count, Out out, In images) {
  Index i = thread_index(), image = i;
  if (i >= count) return;
  Index px = peel<POSITIONS_X>(image), py = peel<POSITIONS_Y>(image);
  T result = MAX ? LOWEST : 0;
  each_pixel(py, px, [&](Index pixel) {
    T value = images[image * PIXELS + pixel];
    result = MAX ? maximum(result, value) : result + value;
  });
  out[i] = MAX ? result : result / area(py, px);
}

// Whether no earlier pixel of the window has the same value as this one.
__device__ inline bool is_first(In image, Index pixel, Index py, Index px) {
  bool first = true;
  each_pixel(py, px, [&](Index other) {
    if (other < pixel && image[other] == image[pixel]) first = false;
  });
  return first;
}

KERNEL pool_grad(Index count, Out dimages, In images, In out, In dout) {
  Index i = thread_index(), image = i;
  if (i >= count) return;
  Index x = peel<IMAGE_X>(image), y = peel<IMAGE_Y>(image);
  T sum = 0;
  for (Index py = Y::first_position(y); py < Y::end_position(y); py++) {
    for (Index px = X::first_position(x); px < X::end_position(x); px++) {
      Index window = image * POSITIONS + py * POSITIONS_X + px;
      if (!MAX)
        sum += dout[window] / area(py, px);
      else if (images[i] == out[window] && is_first(images + image * PIXELS, y * IMAGE_X + x, py, px))
        sum += dout[window];
    }
  }
  dimages[i] = sum;
}
