// The steps around convolution's matrix products. Columns are [channel, tap, image, position], and
// products are [filter, image, position], so that the whole batch is one product.

constexpr Index TAPS = SIZE_Y * SIZE_X;

// A thread copies one window of one channel. `width` is the length of a row of the columns.
KERNEL im2col(Index count, Out columns, In images, Index width) {
  Index image = thread_index();
  if (image >= count) return;
  Index px = peel<POSITIONS_X>(image), py = peel<POSITIONS_Y>(image), plane = image;
  Index channel = peel<CHANNELS>(image);
  Index target = channel * TAPS * width + image * POSITIONS + py * POSITIONS_X + px;
  for (Index ty = 0; ty < SIZE_Y; ty++) {
    for (Index tx = 0; tx < SIZE_X; tx++, target += width) {
      Index y = Y::pixel(py, ty), x = X::pixel(px, tx);
      columns[target] = Y::holds(y) && X::holds(x) ? images[plane * PIXELS + y * IMAGE_X + x] : 0;
    }
  }
}

// A thread gathers all the copies of one pixel, so overlaps need no atomics.
KERNEL col2im(Index count, Out images, In columns, Index width) {
  Index i = thread_index(), image = i;
  if (i >= count) return;
  Index x = peel<IMAGE_X>(image), y = peel<IMAGE_Y>(image), channel = peel<CHANNELS>(image);
  Index source = channel * TAPS * width + image * POSITIONS;
  T sum = 0;
  for (Index ty = 0; ty < SIZE_Y; ty++) {
    for (Index tx = 0; tx < SIZE_X; tx++, source += width) {
      Index py = Y::position(y, ty), px = X::position(x, tx);
      if (py >= 0 && px >= 0) sum += columns[source + py * POSITIONS_X + px];
    }
  }
  images[i] = sum;
}

// Where element i of the NCHW output lies among the products, and which filter made it.
__device__ inline Index product_of(Index i, Index width, Index& filter) {
  Index position = peel<POSITIONS>(i);
  filter = peel<FILTERS>(i);
  return filter * width + i * POSITIONS + position;
}

// bias may be null.
KERNEL from_products(Index count, Out y, In products, In bias, Index width) {
  Index i = thread_index(), filter;
  if (i >= count) return;
  T product = products[product_of(i, width, filter)];
  y[i] = bias ? product + bias[filter] : product;
}

KERNEL to_products(Index count, Out products, In y, Index width) {
  Index i = thread_index(), filter;
  if (i < count) products[product_of(i, width, filter)] = y[i];
}
