"""Measuring memory, laying tensors out in it, and giving it back."""
