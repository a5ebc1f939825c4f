"""Anyone's function as a function of flat arrays."""
