"""Telling where the memory is, and who holds it."""
