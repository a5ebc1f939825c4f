"""A PyTorch step as a tape: how it is recorded, replayed and judged."""
