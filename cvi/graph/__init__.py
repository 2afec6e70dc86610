"""A model as a graph of nodes, and its sites as factors on that graph.

This is the only package that reads NumPyro's traces and JAX's jaxprs.
"""
