"""Run one as `python -m benchmarks.NAME`. Each saves its table in results/, from which the docs take it."""
