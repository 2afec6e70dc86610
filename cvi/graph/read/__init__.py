"""Trace a NumPyro model into a `Model`, without running or compiling it."""
