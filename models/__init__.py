"""Plain NumPyro models with data loaders, for tests and benchmarks."""
