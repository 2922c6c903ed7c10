"""Judging the comparison: whether memory grows, and why. Nothing here changes the training."""
