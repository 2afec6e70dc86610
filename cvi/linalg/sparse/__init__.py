"""A precision of any pattern, which is factorised on the host."""
