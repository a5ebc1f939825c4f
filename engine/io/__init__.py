"""From files to nets and tensors, and back."""
