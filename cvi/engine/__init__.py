"""Fit q: one update, one sweep, one controller, and a search over starts."""
