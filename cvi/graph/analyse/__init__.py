"""Prove things about a graph, and rewrite it, without reading any data."""
