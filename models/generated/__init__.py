"""Random NumPyro models, and the comparison of our reading of them with NumPyro's."""
