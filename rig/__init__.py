"""What the tests and the benchmarks share: ranks, models, engines and independent measurements of memory."""
