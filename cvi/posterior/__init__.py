"""The fitted distribution, which needs neither the model nor its data."""
