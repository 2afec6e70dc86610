"""Discrete latents, summed out of a model and drawn given the rest."""
