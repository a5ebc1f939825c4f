"""Bounds far above real use, so that a runaway file is refused at once."""

MAX_FILE_BYTES = 64 << 20
MAX_DEPTH = 64
MAX_OPS = 200_000
