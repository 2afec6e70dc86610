"""Every model with a known answer, on several seeds; see docs/testing.md."""
