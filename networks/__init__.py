"""Bundled networks: data only."""
