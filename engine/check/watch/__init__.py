"""Finds the hand-written derivatives in running code, and checks each alone."""
