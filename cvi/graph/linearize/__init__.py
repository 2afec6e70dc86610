"""Find the sparse design matrices of an affine function."""
