"""Registered operators and nets as functions of flat arrays."""
