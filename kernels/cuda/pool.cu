// The gradient gathers from the windows that cover a pixel, so overlaps need no atomics.

// The part of a window that lies in the image.
struct Patch {
  Index top, bottom, left, right;

  __device__ Patch(Index py, Index px)
      : top(Y::first_pixel(py)), bottom(Y::end_pixel(py)),
        left(X::first_pixel(px)), right(X::end_pixel(px)) {}

  __device__ T area() const { return T((bottom - top) * (right - left)); }

  // The first pixel, in reading order, that has this value.
  __device__ Index find(In image, T value) const {
    for (Index y = top; y < bottom; y++)
      for (Index x = left; x < right; x++)
        if (image[y * IMAGE_X + x] == value) return y * IMAGE_X + x;
    return -1;
  }
};

KERNEL pool(Index count, Out out, In images) {
  Index i = thread_index(), image = i;
  if (i >= count) return;
  Index px = peel<POSITIONS_X>(image), py = peel<POSITIONS_Y>(image);
  T result = MAX ? LOWEST : 0;
  for (Index ty = 0; ty < SIZE_Y; ty++) {  // constant bounds, so that the loads are issued together
    Index y = Y::pixel(py, ty);
    if (!Y::holds(y)) continue;
    for (Index tx = 0; tx < SIZE_X; tx++) {
      Index x = X::pixel(px, tx);
      if (!X::holds(x)) continue;
      T value = images[image * PIXELS + y * IMAGE_X + x];
      result = MAX ? maximum(result, value) : result + value;
    }
  }
  out[i] = MAX ? result : result / Patch(py, px).area();
}

KERNEL pool_grad(Index count, Out dimages, In images, In out, In dout) {
  Index i = thread_index(), image = i;
  if (i >= count) return;
  Index x = peel<IMAGE_X>(image), y = peel<IMAGE_Y>(image), pixel = y * IMAGE_X + x;
  T sum = 0;
  for (Index py = Y::first_position(y); py < Y::end_position(y); py++) {
    for (Index px = X::first_position(x); px < X::end_position(x); px++) {
      Index window = image * POSITIONS + py * POSITIONS_X + px;
      Patch patch(py, px);
      if (!MAX)
        sum += dout[window] / patch.area();
      else if (images[i] == out[window] && patch.find(images + (i - pixel), images[i]) == pixel)
        sum += dout[window];
    }
  }
  dimages[i] = sum;
}
