"""From a NumPyro model to factors; the only code that reads traces and jaxprs."""
