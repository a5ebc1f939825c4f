"""Answers to a test suite's calls of the frameworks' own checkers."""
