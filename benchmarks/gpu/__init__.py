"""`python -m benchmarks.gpu`: checks and timings on a GPU."""
