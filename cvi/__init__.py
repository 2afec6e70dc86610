"""Conjugate-computation variational inference for NumPyro."""
