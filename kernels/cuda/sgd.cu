// Either velocity may be null.
KERNEL sgd(Index count, Out out, Out next_velocity, In param, In grad, In velocity,
           double learning_rate, double momentum) {
  Index i = thread_index();
  if (i >= count) return;
  T step = velocity ? T(momentum) * velocity[i] + grad[i] : grad[i];
  out[i] = param[i] - T(learning_rate) * step;
  if (next_velocity) next_velocity[i] = step;
}
