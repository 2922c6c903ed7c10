"""The phases of ending an engine: check, secure the weights, release. Start at runner.py."""
