"""Judging the evidence: whether memory grows, and why. Nothing here changes the training."""
