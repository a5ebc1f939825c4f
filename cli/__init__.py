"""The three commands. They parse flags and render results; the engine computes."""
