"""Accuracy and time beside other methods; see `python -m benchmarks --help`."""
