"""What a user gets back: `Fit`, its export to ArviZ, prediction and saving."""
