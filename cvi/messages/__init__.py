"""Expected log densities of factors, in closed form, by quadrature or by draws.

The gradient of one in a block's expectation parameter is a message to that block.
"""
