// Either velocity may be null.
KERNEL sgd(Index count, Out out, Out next_velocity, In param, In grad, In velocity,
           double learning_rate, double momentum, double weight_decay) {
  Index i = thread_index();
  if (i >= count) return;
  T step = weight_decay ? grad[i] + T(weight_decay) * param[i] : grad[i];
  if (velocity) step += T(momentum) * velocity[i];
  out[i] = param[i] - T(learning_rate) * step;
  if (next_velocity) next_velocity[i] = step;
}
