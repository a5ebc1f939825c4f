// A window that slides over images. Each constant comes for both axes, as NAME_Y and NAME_X.

template <Index IMAGE, Index SIZE, Index STRIDE, Index PADDING, Index DILATION, Index COUNT>
struct Axis {
  // The pixel that this tap of the window at this position sees.
  __device__ static Index pixel(Index position, Index tap) {
    return position * STRIDE + tap * DILATION - PADDING;
  }

  __device__ static bool holds(Index pixel) { return 0 <= pixel && pixel < IMAGE; }

  // The position at which this tap sees this pixel, or -1 if there is none.
  __device__ static Index position(Index pixel, Index tap) {
    Index found = pixel + PADDING - tap * DILATION;
    return found >= 0 && peel<STRIDE>(found) == 0 && found < COUNT ? found : -1;
  }

  // For windows without dilation: the pixels in one, and the positions that cover a pixel.
  __device__ static Index first_pixel(Index position) { return greater(pixel(position, 0), 0); }
  __device__ static Index end_pixel(Index position) { return lesser(pixel(position, SIZE), IMAGE); }

  __device__ static Index first_position(Index pixel) {
    Index found = greater(pixel + PADDING - SIZE + STRIDE, 0);
    peel<STRIDE>(found);
    return found;
  }

  __device__ static Index end_position(Index pixel) {
    Index last = pixel + PADDING;
    peel<STRIDE>(last);
    return lesser(last + 1, COUNT);
  }
};

using Y = Axis<IMAGE_Y, SIZE_Y, STRIDE_Y, PADDING_Y, DILATION_Y, POSITIONS_Y>;
using X = Axis<IMAGE_X, SIZE_X, STRIDE_X, PADDING_X, DILATION_X, POSITIONS_X>;

constexpr Index PIXELS = IMAGE_Y * IMAGE_X, POSITIONS = POSITIONS_Y * POSITIONS_X;
