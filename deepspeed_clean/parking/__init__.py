"""Copies of an engine's state, from which it can be put back as it was."""
