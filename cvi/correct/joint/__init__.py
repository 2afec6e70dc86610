"""Correct q(θ) q(x | θ), which maps standard noise to the continuous latents."""
