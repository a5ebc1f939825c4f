"""From a net and tensors to tensors."""
