// X is [rows, 4, WIDTH], and the states are [rows, WIDTH]. A thread takes one cell.

struct Gates {
  Index first;
  T i, f, o, g;

  __device__ Gates(Index cell, In x, T forget_bias) {
    Index column = peel<WIDTH>(cell);
    first = cell * 4 * WIDTH + column;
    i = sigmoid(x[first]);
    f = sigmoid(x[first + WIDTH] + forget_bias);
    o = sigmoid(x[first + 2 * WIDTH]);
    g = tanh(x[first + 3 * WIDTH]);
  }
};

KERNEL lstm_unit(Index count, Out c, Out h, In x, In c_prev, double forget_bias) {
  Index cell = thread_index();
  if (cell >= count) return;
  Gates gates(cell, x, forget_bias);
  T state = gates.f * c_prev[cell] + gates.i * gates.g;
  c[cell] = state;
  h[cell] = gates.o * tanh(state);
}

// Either gradient may be null.
KERNEL lstm_unit_grad(Index count, Out dx, Out dc_prev, In x, In c_prev, In c, In dc, In dh,
                      double forget_bias) {
  Index cell = thread_index();
  if (cell >= count) return;
  auto [first, i, f, o, g] = Gates(cell, x, forget_bias);
  T squashed = tanh(c[cell]), dstate = dc[cell] + dh[cell] * o * (1 - squashed * squashed);
  if (dc_prev) dc_prev[cell] = dstate * f;
  if (!dx) return;
  dx[first] = dstate * g * i * (1 - i);
  dx[first + WIDTH] = dstate * c_prev[cell] * f * (1 - f);
  dx[first + 2 * WIDTH] = dh[cell] * squashed * o * (1 - o);
  dx[first + 3 * WIDTH] = dstate * i * (1 - g * g);
}
