"""CVI as a guide for stock SVI."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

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

from cvi.blocks.block import PARAMS, Q
from cvi.blocks.params import ParamBlock
from cvi.devices.arrays import is_traced
from cvi.devices.raveled import Raveled
from cvi.engine.control import State
from cvi.engine.step import Batch, Engine
from cvi.graph.model import Data, Model, Values
from cvi.graph.read.arguments import Arguments, ModelFunction
from cvi.graph.read.batches import read_subsampling
from cvi.infer.aside import AllRowsAside, can_step_aside
from cvi.infer.cvi import CVI
from cvi.infer.feed import Batches, Feed, Fitted, make_feed
from cvi.infer.optimizer import Natural
from cvi.infer.resume import flatten
from cvi.infer.stage import Stage, unravel
from cvi.infer.witness import OTHER_DATA, agree
from cvi.plan.batches import local_names
from cvi.plan.choose import Choices, Groups
from cvi.plan.forms import Families
from cvi.posterior.posterior import generator
from cvi.results.fit import Fit

# Quantiles take as many draws as two seconds of work allow, within these bounds.
QUANTILE_WORK, QUANTILE_DRAWS = 2e9, (1000, 40_000)
CLOCK = 2**20  # Its latest origin, from which float32 still counts in ones.


class AutoCVI(AutoGuide):
    """A guide with the plan of `CVI`, for `SVI` with `NaturalGradient`.

    It has one start; `to_fit` adds the others, the correction and a verdict.
    See `CVI` for the options.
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
        if numpyro.get_mask() is False:
            return guide_predictions(feed, feed.posterior(current, params))
        stage = feed.read((args, kwargs))
        plan, engine, inputs = stage.plan, stage.engine, stage.inputs
        given: dict[str, Any] = {PARAMS: params}
        batch = Batch()
        if engine.plate:
            state = unravel(current.raveled)
            batch = engine.batch(inputs, state)
            state = state._replace(q={**state.q, **given})
            given |= fit_locals(engine, inputs, state) if engine.locals else {}
        own = replace(stage, inputs=batch.plain(inputs)) if engine.plate else stage
        values, log_q = own.draw(current.raveled, given, next_key())
        for block in engine.locals:  # The model scales their densities to all rows.
            entropy = block.form.family.entropy(given[block.name])
            log_q -= (engine.scale - 1) * entropy.sum()
        if natural.step_size:
            gradient, elbo = change(stage, current, given, feed.witness(inputs.data))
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
        fitted = self._posterior(params, (args, kwargs) if args or kwargs else None)
        draws = fitted.draw_many(rng_key, math.prod(sample_shape))
        return jax.tree.map(lambda x: x.reshape((*sample_shape, *x.shape[1:])), draws)

    def median(self, params: dict[str, Any]) -> dict[str, Array]:
        """Estimate each site's median from draws."""
        return self.quantiles(params, 0.5)

    def quantiles(self, params: dict[str, Any], quantiles: Any) -> dict[str, Array]:
        """Estimate each site's quantiles, along a new first axis, from draws."""
        fitted = self._posterior(params)
        count = int(np.clip(QUANTILE_WORK / fitted.stage.plan.work, *QUANTILE_DRAWS))
        draws = fitted.draw_many(jax.random.key(0), count)
        return jax.tree.map(partial(quantile, levels=quantiles), draws)

    def to_fit(
        self, rng_key: Array, params: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Fit:
        """End a run of SVI as `CVI.run` ends: with the correction and a verdict.

        The q in `params` is the first start, and goes on if it has not converged.
        Further starts follow where the optimum may not be unique.

        Args:
            rng_key: The key of those starts and of the correction.
            params: As from `SVI.run` or `SVI.get_params`.
            *args: The model's arguments, with all rows; by default those of `SVI.init`.
            **kwargs: The same.
        """
        feed, natural = self._ready(), self._natural(params)
        if not (args or kwargs):
            if not agree(natural.witness, feed.witness(feed.inputs.data)):
                raise ValueError(OTHER_DATA.format("to_fit"))
            assert self._origin
            args, kwargs = self._origin[0]
        q = dict(natural.state.q)
        if (model := feed.plan.model).params:
            q[PARAMS] = ParamBlock(model, ()).at(feed.inputs.data, params)
        resume = {key: x.astype(float) for key, x in flatten(q).items()}
        families, blocks = self._choices
        with feed.fitting() as function:
            fitter = CVI(function, families=families, blocks=blocks)
            return fitter._run(rng_key, (args, kwargs), resume)

    def _start(self, args: tuple, kwargs: dict, key: Array) -> Natural:
        """Plan the model; NumPyro calls this only when the parameter has no value."""
        if is_traced((args, kwargs)):
            raise ValueError(
                "AutoCVI reads the data in SVI.init, so they cannot be traced there. "
                "Call init outside jax.jit; update can be jitted."
            )
        with jax.core.eval_context():
            rng = np.random.default_rng(0) if is_traced(key) else generator(key)
            self._origin = (args, kwargs), copy.deepcopy(rng), jax.enable_x64.value
            state, feed = self._plan((args, kwargs), rng), self._ready()
        clock: Any = rng.integers(CLOCK)
        clock = jax.random.randint(key, (), 0, CLOCK) if is_traced(key) else clock
        natural = Natural(Raveled.of(state), clock, feed.witness(feed.inputs.data))
        return jax.tree.map(as_parameter, natural)

    def _plan(self, arguments: Arguments, rng: np.random.Generator) -> State:
        model, choices = self.model, Choices.of(*self._choices)
        found = read_subsampling(model, *arguments)
        feed = can_step_aside(found) and AllRowsAside.of(
            model, arguments, choices, found
        )
        self._feed = feed or make_feed(model, arguments, found, choices, rng)
        return self._feed.start(rng)

    def _posterior(
        self, params: dict[str, Any], arguments: Arguments | None = None
    ) -> Fitted:
        feed, natural = self._ready(), self._natural(params)
        own = {name: params[name] for name in feed.plan.model.params}
        return feed.posterior(natural, own, arguments)

    def _natural(self, params: dict[str, Any]) -> Natural:
        if not isinstance(params, Mapping) or self._name not in params:
            raise ValueError(
                f"params must hold this guide's {self._name!r}: pass `result.params` "
                "from SVI.run, or `svi.get_params(state)`."
            )
        return params[self._name]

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


def as_parameter(x: Any) -> Array:
    """A float array of the caller's precision, without compiling a conversion."""
    if is_traced(x):
        return x.astype(float)
    return jax.device_put(np.array(x, jax.dtypes.canonicalize_dtype(float)))


def quantile(draws: Array, levels: Any) -> Array:
    if is_traced((draws, levels)):
        return jnp.quantile(draws, jnp.asarray(levels), axis=0)
    return as_parameter(np.quantile(np.asarray(draws, float), levels, axis=0))


def next_key() -> Array:
    return cast(Array, numpyro.prng_key())


def guide_predictions(feed: Feed, fitted: Fitted) -> dict[str, Array]:
    plan, values = fitted.stage.plan, fitted.draw(next_key())
    if not (isinstance(feed, Batches) and feed.order is None):
        return emit(plan.model, values)
    # The model draws the locals of a stream's new rows from their prior.
    local = local_names(plan.model, feed.first.batched.plate)
    return record(plan.model, {n: x for n, x in values.items() if n not in local})


fit_locals = jax.jit(Engine.fit_locals, static_argnums=0)


def change(
    stage: Stage, natural: Natural, given: Q, witness: Array
) -> tuple[Natural, Array]:
    """The parameter less its value after one step, and that step's ELBO."""
    step_size = natural.step_size
    state, elbo = stage.step(natural.raveled, given, natural.clock, step_size or 1.0)
    after = Natural(state, natural.clock + 1, witness, step_size)
    return jax.tree.map(jnp.subtract, natural, after), elbo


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
