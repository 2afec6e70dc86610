"""Code for JAX's ways to index and to loop. `{x}` is the operand.

`{index}` is in range, and `{wild}` may be out of range either way. `{stray}` is seldom
wild: there a jaxpr does not show that the mode was asked for, so we refuse the model.
"""

# These rearrange the first axis, and so stay in the operand's domain.
MOVES = (
    "{x}[{index:1}]",
    "{x}[{index:1}]",
    "{x}[{index:1} - {n}]",
    "{x}[..., {index:1}]",
    "{x}[::-1]",
    "{x}.T",
    "jnp.roll({x}, 1, 0)",
    "{x}.at[{wild:1}].get(mode='clip')",
    "{x}.at[{wild:1}].get(mode='fill', fill_value={fill})",
    "{x}.at[{wild:1}].get(mode='drop', fill_value={fill}, wrap_negative_indices=False)",
    "{x}.at[{index:1}].get(mode='promise_in_bounds')",
    "jnp.take({x}, {index:1}, axis=0)",
    "jnp.take({x}, {wild:1}, axis=0, mode='wrap')",
    "jnp.take({x}, {wild:1}, axis=0, mode='clip')",
    "jnp.take({x}, {wild:1}, axis=-1, mode='fill', fill_value={fill})",
    "jnp.take_along_axis({x}, {index:rank}, -1)",
    "jnp.take_along_axis({x}, {wild:rank}, 0, mode='clip')",
    "jnp.take_along_axis({x}, {wild:rank}, 0, mode='fill', fill_value={fill})",
    "lax.dynamic_slice_in_dim(jnp.repeat({x}, 2, 0), {index:0}, {n})",
    "{x}.at[{index:0}].set({fill})",
    "{x}.at[{stray:0}].set({fill}, mode='drop')",
    "{x}.at[{wild:0}].set({fill}, mode='clip')",
    "jnp.pad({x}, 1, constant_values={fill})[(slice(-2),) * {rank}]",
    "jnp.where({mask:rank}, {x}, {fill})",
)
# These drop an axis, and stay in the domain too.
PICKS = (
    "{x}[0]",
    "{x}[-1]",
    "{x}[{index:0}]",
    "{x}[{index:0}]",
    "{x}[..., {index:0} - {n}]",
    "{x}.at[{stray:0}].get(mode='clip')",
    "jnp.take({x}, {wild:0}, axis=0, mode='clip')",
    "{x}.at[{wild:0}].get(mode='fill', fill_value={fill})",
    "lax.dynamic_index_in_dim({x}, {index:0}, keepdims=False)",
)
# The rest are for real operands; `{real:rank}` is a second one of the same shape.
REDUCTIONS = ("{x}.sum(0)", "{x}.mean(-1)", "({x} @ {data:1})")
ALONG_AN_AXIS = (
    "{x}.at[{index:1}].add({real:rank})",
    "{x}.at[{stray:1}].add({real:rank}, mode='drop')",
    "{x}.at[{wild:1}].add({real:rank}, mode='clip')",
    "{x}.at[{index:0}].set({real:0})",
    "{x}.at[{index:1}].multiply(0.5)",
    "lax.dynamic_update_index_in_dim({x}, {real:rank}[0], {index:0}, 0)",
    "jax.ops.segment_sum({x}, {index:1}, {n})",
    "jax.ops.segment_sum({x}, {stray:1}, {n}, mode='drop')",
    "jnp.cumsum({x}, 0)",
    "({data:2} @ {x})",
    "lax.scan(lambda c, r: (c / 2 + r, c), {x}[0], {x}, reverse={either})[1]",
    "lax.scan(lambda c, r: (r, c - r), {x}[0], {x}, reverse={either})[1]",
    "lax.scan(lambda i, _: (i + 1, {x}[i]), 0, length={n}, reverse={either})[1]",
    "lax.scan(lambda i, _: (i - 1, {x}[i]), -1, length={n}, reverse={either})[1]",
    "lax.fori_loop(1, {n}, lambda i, c: c.at[i].add(c[i - 1] / 2), {x})",
    "lax.map(jnp.sin, {x})",
    "lax.associative_scan(jnp.add, {x}, reverse={either})",
)
ELEMENTWISE = (
    "({x} + {real:rank})",
    "({x} + {real:rank})",
    "({x} - {real:0})",
    "({x} * {data:rank})",
    "({x} * {data:rank} + {real:0})",
    "({x} * {real:rank})",
    "({x} * {real:0})",
    "({x} / {positive:0})",
    "jnp.tanh({x})",
    "jnp.where({mask:rank}, {x}, {real:rank})",
    "lax.cond({test}, lambda u: u / 2, lambda u: 1 - u, {x})",
    "lax.switch({wild:0}, [jnp.negative, lambda u: u + 1, lambda u: u / 2], {x})",
    "lax.fori_loop(0, 2, lambda i, c: c / 2 + i, {x})",
    "lax.scan(lambda c, _: (c * {unit:0}, None), {x}, length=2)[0]",
    "({x} * lax.while_loop(lambda c: c < 1, lambda c: 2 * c, {datum}))",
    "jax.checkpoint(lambda u: u / 2)({x})",
)
