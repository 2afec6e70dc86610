"""Refuse bad data before a fit, and hold the reading against NumPyro after it."""
