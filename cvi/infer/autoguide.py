"""CVI as a guide for stock SVI."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import cloudpickle
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro import handlers
from numpyro.infer.autoguide import AutoGuide

from cvi.blocks.block import PARAMS, Draw, Inputs, Q
from cvi.devices.batching import batch_size, batched
from cvi.engine.control import State
from cvi.engine.step import Engine
from cvi.graph.model import Data, Model, Values
from cvi.graph.read.arguments import Arguments, ModelFunction
from cvi.infer.feed import Batches, Feed, make_feed
from cvi.infer.optimizer import Natural
from cvi.plan.batches import local_names
from cvi.plan.choose import Choices, Groups, Plan
from cvi.plan.forms import Families
from cvi.posterior.posterior import generator

# Quantiles take as many draws as two seconds of work allow, within these bounds.
QUANTILE_WORK, QUANTILE_DRAWS = 2e9, (1000, 40_000)


class AutoCVI(AutoGuide):
    """A guide with the plan of `CVI`, for `SVI` with `NaturalGradient`.

    It has one start, and no correction or verdict. See `CVI` for the options.
    """

    def __init__(
        self,
        model: ModelFunction,
        *,
        prefix: str = "auto",
        families: Families | None = None,
        blocks: Groups = None,
    ) -> None:
        super().__init__(model, prefix=prefix)
        self._choices = (families or {}, blocks)
        self._name = f"{prefix}_cvi"
        self._feed: Feed | None = None
        self._origin: tuple[Arguments, np.random.Generator, bool] | None = None

    def __reduce__(self) -> tuple:
        """A plan cannot be pickled, so the copy plans again from `SVI.init`'s data."""
        state = self.model, self.prefix, self._choices, self._origin
        return replanned, (cloudpickle.dumps(state),)  # Closures too.

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        natural: Any = numpyro.param(self._name, partial(self._start, args, kwargs))
        feed = self._ready()
        params = declare_params(feed.plan.model, feed.inputs.data)
        current, params = lax.stop_gradient((natural, params))
        state = current.state._replace(q={**current.state.q, PARAMS: params})
        if numpyro.get_mask() is False:
            return guide_predictions(feed, state.q, natural.witness)
        plan, engine, inputs = feed.read((args, kwargs))
        batch = engine.batch(inputs, state)
        given: dict[str, Any] = {PARAMS: params}
        given |= fit_locals(engine, inputs, state) if engine.locals else {}
        q: Q = {**state.q, **given}
        values, log_q = draw_latents(plan, batch.plain(inputs), q, numpyro.prng_key())
        for block in engine.locals:  # The model scales their densities to all rows.
            log_q -= (engine.scale - 1) * block.form.family.entropy(q[block.name]).sum()
        if natural.step_size:
            witness = feed.witness(inputs.data)
            gradient, elbo = change(engine, inputs, current, given, witness)
            # A bad batch shows in the loss, so that `stable_update` can skip it.
            log_q += carry(natural, gradient) + (0 * elbo if engine.plate else 0)
        else:
            log_q += refuse(natural)
        add_factor(f"_{self._name}", log_q)
        if not engine.plate:
            return emit(plan.model, values)
        with handlers.substitute(data={engine.plate.name: jnp.asarray(batch.rows)}):
            numpyro.plate(*engine.plate)  # The model takes its rows from this trace.
        return record(plan.model, values)

    def sample_posterior(
        self,
        rng_key: Array,
        params: dict[str, Any],
        *args: Any,
        sample_shape: Sequence[int] = (),
        **kwargs: Any,
    ) -> dict[str, Array]:
        """Draw the latent and deterministic sites of the data that were fitted."""
        plan, inputs, q = self._posterior(
            params, (args, kwargs) if args or kwargs else None
        )
        keys = jax.random.split(rng_key, int(np.prod(sample_shape)))
        draws = draw_many(plan, inputs, q, keys)
        return jax.tree.map(lambda x: x.reshape((*sample_shape, *x.shape[1:])), draws)

    def median(self, params: dict[str, Any]) -> dict[str, Array]:
        """Estimate each site's median from draws."""
        return self.quantiles(params, 0.5)

    def quantiles(self, params: dict[str, Any], quantiles: Any) -> dict[str, Array]:
        """Estimate each site's quantiles, along a new first axis, from draws."""
        plan, inputs, q = self._posterior(params)
        count = int(np.clip(QUANTILE_WORK / plan.work, *QUANTILE_DRAWS))
        draws = draw_many(plan, inputs, q, jax.random.split(jax.random.key(0), count))
        return jax.tree.map(
            lambda x: jnp.quantile(x, jnp.asarray(quantiles), axis=0), draws
        )

    def _start(self, args: tuple, kwargs: dict, key: Array) -> Natural:
        """Plan the model; NumPyro calls this only when the parameter has no value."""
        if any(map(is_traced, jax.tree.leaves((args, kwargs)))):
            raise ValueError(
                "AutoCVI reads the data in SVI.init, so they cannot be traced there. "
                "Call init outside jax.jit; update can be jitted."
            )
        with jax.core.eval_context():
            rng = np.random.default_rng(0) if is_traced(key) else generator(key)
            self._origin = (args, kwargs), copy.deepcopy(rng), jax.enable_x64.value
            state, feed = self._plan((args, kwargs), rng), self._ready()
        clock = jax.random.randint(key, (), 0, 2**20)
        natural = Natural(state, clock, feed.witness(feed.inputs.data))
        return jax.tree.map(lambda x: jnp.array(x, float), natural)

    def _plan(self, arguments: Arguments, rng: np.random.Generator) -> State:
        self._feed = make_feed(self.model, arguments, Choices.of(*self._choices), rng)
        return self._feed.start(rng)

    def _posterior(
        self, params: dict[str, Any], arguments: Arguments | None = None
    ) -> tuple[Plan, Inputs, Q]:
        feed, natural = self._ready(), params[self._name]
        own = {name: params[name] for name in feed.plan.model.params}
        q = {**natural.state.q, PARAMS: own}
        return feed.posterior(q, natural.witness, arguments)

    def _ready(self) -> Feed:
        if self._feed is None:
            raise RuntimeError(
                "This AutoCVI has not seen its model yet: call SVI.init."
            )
        return self._feed


def replanned(state: bytes) -> AutoCVI:
    model, prefix, (families, blocks), origin = cloudpickle.loads(state)
    guide = AutoCVI(model, prefix=prefix, families=families, blocks=blocks)
    if origin:
        guide._origin = arguments, rng, x64 = origin
        with jax.enable_x64(x64):
            guide._plan(arguments, copy.deepcopy(rng))
    return guide


class Carrier(dist.Unit):
    """A factor that every loss differentiates; `TraceGraph_ELBO` skips a plain one."""

    has_rsample = True


def add_factor(name: str, log_factor: Array) -> None:
    fn = Carrier(log_factor)
    numpyro.sample(name, fn, obs=fn.sample(None), infer={"is_auxiliary": True})


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def guide_predictions(feed: Feed, q: Q, witness: Array) -> dict[str, Array]:
    plan, inputs, q = feed.posterior(q, witness)
    values, _ = draw_latents(plan, inputs, q, numpyro.prng_key())
    if not (isinstance(feed, Batches) and feed.order is None):
        return emit(plan.model, values)
    # The model draws the locals of a stream's new rows from their prior.
    local = local_names(plan.model, feed.first.batched.plate)
    return record(plan.model, {n: x for n, x in values.items() if n not in local})


fit_locals = jax.jit(Engine.fit_locals, static_argnums=0)


@partial(jax.jit, static_argnums=0)
def change(
    engine: Engine, inputs: Inputs, natural: Natural, given: Q, witness: Array
) -> tuple[Natural, Array]:
    """The parameter less its value after one step, and that step's ELBO."""
    key = jax.random.key(natural.clock.round().astype(int))
    keys, step_size = jax.random.split(key, len(engine.blocks)), natural.step_size
    state, info = engine.step(inputs, natural.state, given, keys, step_size or 1.0)
    after = Natural(state, natural.clock + 1, witness, step_size)
    return jax.tree.map(jnp.subtract, natural, after), info.shares.sum()


@jax.custom_jvp
def carry(natural: Natural, gradient: Natural) -> Array:
    """Zero, with the given gradient."""
    return jnp.zeros(())


@carry.defjvp
def carry_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    products = jax.tree.map(jnp.vdot, primals[1], tangents[0])
    return jnp.zeros(()), sum(jax.tree.leaves(products), jnp.zeros(()))


@jax.custom_jvp
def refuse(natural: Natural) -> Array:
    """Zero, with no gradient to be had."""
    return jnp.zeros(())


@refuse.defjvp
def refuse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    raise ValueError(
        "AutoCVI's gradient is a natural-gradient step, which another optimizer would "
        "distort. Use SVI(model, guide, cvi.NaturalGradient(), loss)."
    )


@partial(jax.jit, static_argnums=0)
def draw_latents(
    plan: Plan, inputs: Inputs, q: Q, key: Array
) -> tuple[dict[str, Array], Any]:
    """Draw constrained values, and their log density under q."""
    total, keys = Draw(), jax.random.split(key, len(plan.blocks))
    for block, subkey in zip(plan.draw_order, keys, strict=True):
        total = total.join(block.sample(inputs, q, subkey, total))
    values, log_jacobian = plan.model.constrain(
        total.free, inputs.data, {**q[PARAMS], **total.values}
    )
    return {
        name: values[name] for name in plan.model.latents
    }, total.log_q - log_jacobian


@partial(jax.jit, static_argnums=0)
def draw_many(plan: Plan, inputs: Inputs, q: Q, keys: Array) -> dict[str, Array]:
    model = plan.model

    def one(key: Array) -> dict[str, Array]:
        values, _ = draw_latents(plan, inputs, q, key)
        derived, known = dict(model.deterministic), {**q[PARAMS], **values}
        seed = (
            {model.seed: jax.random.bits(key, dtype=np.uint32)} if model.random else {}
        )
        return values | model.evaluate(derived, inputs.data, known, seed)

    return batched(one, keys, batch_size(plan.joint.cost.width))


def declare_params(model: Model, data: Data) -> dict[str, Any]:
    """Name the model's `param` sites in the guide, to learn their current values."""
    return {
        name: numpyro.param(
            name,
            lambda _, param=param: model.evaluate(param.initial, data, {}),
            constraint=model.evaluate(param.constraint, data, {}),
        )
        for name, param in model.params.items()
    }


def emit(model: Model, values: Values) -> dict[str, Array]:
    """Record each latent, or those of its rows that a subsampled plate picks."""
    picks, picked = {}, {}
    for name, value in values.items():
        factor = model.factors[name]
        for frame in factor.plates:
            if (batch := model.subsamples.get(frame.name)) is not None:
                if frame.name not in picks:
                    with numpyro.plate(frame.name, frame.size, batch) as picks[
                        frame.name
                    ]:
                        pass
                value = jnp.take(value, picks[frame.name], frame.dim - factor.event_dim)
        picked[name] = value
    return record(model, picked)


def record(model: Model, values: Values) -> dict[str, Any]:
    return {
        name: numpyro.sample(
            name, dist.Delta(x, event_dim=model.factors[name].event_dim)
        )
        for name, x in values.items()
    }
