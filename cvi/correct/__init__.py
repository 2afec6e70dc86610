"""Correct a fitted q against the model's own density, and judge the result.

Both correctors work in q's noise space, and know nothing of how q was fitted.
"""
