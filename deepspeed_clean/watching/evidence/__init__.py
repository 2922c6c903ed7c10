"""Collecting evidence: counters, batches, storages and their holders. Nothing here draws a conclusion."""
