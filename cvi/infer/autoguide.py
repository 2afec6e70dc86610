"""CVI as a guide for stock SVI."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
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
from cvi.engine.step import State, init, step
from cvi.graph.check.screen import screen
from cvi.graph.model import Data, Model, Values
from cvi.graph.read.arguments import Arguments, is_float, is_key
from cvi.graph.read.batches import read_subsampling
from cvi.graph.read.reader import read
from cvi.infer.feed import Feed, local_entropy
from cvi.infer.minibatch import choose_route
from cvi.infer.optimizer import Natural
from cvi.infer.program import Program, lookup
from cvi.plan.batches import local_names
from cvi.plan.choose import Groups, Plan
from cvi.posterior.posterior import generator

QUANTILE_DRAWS = (1000, 40_000)  # The fewest and the most.
QUANTILE_WORK = 2e9


class AutoCVI(AutoGuide):
    """A guide with the plan of `CVI`, for `SVI` with `NaturalGradient`.

    It has one start, and no correction or verdict. See `CVI` for the options.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        prefix: str = "auto",
        families: Mapping[str, Any] | None = None,
        blocks: Groups = None,
    ) -> None:
        super().__init__(model, prefix=prefix)
        self._choices = (families or {}, blocks)
        self._name = f"{prefix}_cvi"
        self._fitted: tuple[Program, Inputs] | None = None
        self._fingerprint: Hashable = None
        self._feed: Feed | None = None
        self._origin: tuple[Arguments, np.random.Generator, bool] | None = None

    def __reduce__(self) -> tuple:
        """A plan cannot be pickled, so the copy plans again from `SVI.init`'s data."""
        state = self.model, self.prefix, self._choices, self._origin
        return replanned, (cloudpickle.dumps(state),)  # Closures too.

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        natural: Any = numpyro.param(self._name, partial(self._start, args, kwargs))
        predicting = numpyro.get_mask() is False
        if self._feed:
            return self._call_on_batch(self._feed, natural, (args, kwargs), predicting)
        plan, inputs = (
            self._trained(natural) if predicting else self._read(args, kwargs)
        )
        params = declare_params(plan.model, inputs.data)
        current, params = lax.stop_gradient((natural, params))
        q = {**current.state.q, PARAMS: params}
        values, log_q = draw(plan, inputs, q, numpyro.prng_key())
        if not predicting:
            carrier = (
                carry(natural, change(plan, inputs, current, params))
                if natural.step_size
                else refuse(natural)
            )
            add_factor(f"_{self._name}", log_q + carrier)
        return emit(plan.model, values)

    def _call_on_batch(
        self, feed: Feed, natural: Natural, arguments: Arguments, predicting: bool
    ) -> dict[str, Array]:
        first = feed.first.batched.plan.model
        params = declare_params(first, feed.first.inputs.data)
        current, params = lax.stop_gradient((natural, params))
        q = {**current.state.q, PARAMS: params}
        if predicting:
            plan, inputs, q = feed.posterior(q)
            values, _ = draw(plan, inputs, q, numpyro.prng_key())
            if feed.whole:
                return emit(plan.model, values)
            # The model draws the locals of new rows from their prior.
            local = local_names(plan.model, feed.first.batched.plate)
            return record(
                plan.model, {n: x for n, x in values.items() if n not in local}
            )
        batched, inputs = minibatch = feed.read(arguments)
        plan, plate, batch = batched.plan, batched.plate, feed.batch(batched, current)
        q = feed.complete(plan, batch.plain(inputs), q, plate.batch)
        values, log_q = draw(plan, batch.plain(inputs), q, numpyro.prng_key())
        log_q -= (plate.size / plate.batch - 1) * local_entropy(batched, q)
        if natural.step_size:
            gradient, elbo = feed.change(minibatch, batch, current, q)
            carrier = carry(natural, gradient) + 0 * elbo
        else:
            carrier = refuse(natural)
        add_factor(f"_{self._name}", log_q + carrier)
        with handlers.substitute(data={plate.name: batch.rows}):
            numpyro.plate(*plate)  # The model takes these rows from the guide's trace.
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
        plan, inputs, q = self._posterior(params, args, kwargs)
        keys = jax.random.split(rng_key, int(np.prod(sample_shape)))
        draws = draw_many(plan, inputs, q, keys)
        return jax.tree.map(lambda x: x.reshape((*sample_shape, *x.shape[1:])), draws)

    def median(self, params: dict[str, Any]) -> dict[str, Array]:
        """Estimate each site's median from draws."""
        return self.quantiles(params, 0.5)

    def quantiles(self, params: dict[str, Any], quantiles: Any) -> dict[str, Array]:
        """Estimate each site's quantiles, along a new first axis, from draws."""
        plan, inputs, q = self._posterior(params, (), {})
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
            state, data = self._plan((args, kwargs), rng)
        clock = jax.random.randint(key, (), 0, 2**20)
        natural = Natural(state, clock, checksum(data))
        return jax.tree.map(lambda x: jnp.array(x, float), natural)

    def _plan(
        self, arguments: Arguments, rng: np.random.Generator
    ) -> tuple[State, Data]:
        """The first state, and the data that it is bound to, if any."""
        model, choices = self.model, self._choices
        plates, reading = read_subsampling(model, *arguments)
        if not reading:
            self._feed = Feed.of_stream(model, arguments, choices, plates[0])
            return self._feed.start(rng), []
        route = choose_route(model, arguments, screen(reading), plates, choices)
        self._feed = Feed.of_rows(model, arguments, choices, route, rng)
        if self._feed:
            return self._feed.start(rng), []
        self._fingerprint = reading.fingerprint
        self._fitted = program, inputs = route.program, route.inputs
        blocks = program.plan.blocks
        return init(
            blocks, {x.name: x.start(inputs, rng, 0) for x in blocks}
        ), inputs.data

    def _posterior(
        self, params: dict[str, Any], args: tuple, kwargs: dict
    ) -> tuple[Plan, Inputs, Q]:
        natural = params[self._name]
        q = dict(natural.state.q)
        if self._feed:
            names = self._feed.first.batched.plan.model.params
            q[PARAMS] = {name: params[name] for name in names}
            return self._feed.posterior(q, args, kwargs)
        plan, inputs = self._trained(natural, args, kwargs)
        q[PARAMS] = {name: params[name] for name in plan.model.params}
        return plan, inputs, q

    def _setup(self) -> tuple[Program, Inputs]:
        if self._fitted is None:
            raise RuntimeError(
                "This AutoCVI has not seen its model yet: call SVI.init."
            )
        return self._fitted

    def _read(self, args: tuple, kwargs: dict) -> tuple[Plan, Inputs]:
        """Read the model again, on data that may be new or traced."""
        (program, inputs), reading = self._setup(), read(self.model, args, kwargs)
        if reading.fingerprint == self._fingerprint:
            return program.plan, Inputs(reading.data, inputs.layout)
        fielded, wide = bool(program.plan.joint.field), program.plan.wide
        plan = lookup(reading, *self._choices, fielded, wide).plan
        for name, factor in program.plan.model.factors.items():
            now = plan.model.factors.get(name)
            if not now or now.log_prob.shape != factor.log_prob.shape:
                raise ValueError(
                    f"Site {name!r} had {factor.log_prob.shape} rows in SVI.init, and "
                    "others now. AutoCVI needs data of one shape: call SVI.init again."
                )
        return plan, Inputs(reading.data, inputs.layout)

    def _trained(
        self, natural: Natural, args: tuple = (), kwargs: Any = None
    ) -> tuple[Plan, Inputs]:
        """The plan with the data of the last step, from which a field is computed."""
        program, inputs = self._setup()
        if not program.plan.joint.field:
            return program.plan, inputs
        if is_traced(natural.witness):
            # No error can be raised, so a mismatch spoils the draws.
            spoil = jnp.where(matches(natural, inputs.data), 1, jnp.nan)
            data = [x * spoil if is_float(x) else x for x in inputs.data]
            return program.plan, inputs._replace(data=data)
        with jax.core.eval_context():
            if matches(natural, inputs.data):
                return program.plan, inputs
            found = self._read(args, kwargs) if args or kwargs else None
            if found and matches(natural, found[1].data):
                return found
        raise ValueError(
            "These parameters were last updated on other data than SVI.init saw. Pass "
            "those data to sample_posterior, or call SVI.init with them."
        )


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


@jax.jit
def checksum(data: Data) -> Array:
    """Each array's mean size, and a mean that depends on its order."""
    sums = []
    for x in data:
        x = jax.random.key_data(x) if is_key(x) else x
        # An integer scalar is data under `jit` alone.
        if x.size and (x.ndim or is_float(x)):
            x = jnp.nan_to_num(x.real.astype(float).ravel(), posinf=0, neginf=0)
            sums.append((jnp.abs(x).mean(), (x * jnp.cos(jnp.arange(x.size))).mean()))
    return jnp.array(sums).reshape(-1, 2)


def matches(natural: Natural, data: Data) -> Array:
    now = checksum(data)
    return jnp.all(jnp.abs(now - natural.witness) <= 1e-5 * now[:, :1] + 1e-12)


@partial(jax.jit, static_argnums=0)
def change(plan: Plan, inputs: Inputs, natural: Natural, params: Values) -> Natural:
    """The parameter less its value after one step."""
    keys = jax.random.split(
        jax.random.key(natural.clock.round().astype(int)), len(plan.blocks)
    )
    state = natural.state._replace(q={**natural.state.q, PARAMS: params})
    state, _ = step(plan.blocks, inputs, state, keys, natural.step_size)
    state = state._replace(q={name: state.q[name] for name in natural.state.q})
    after = Natural(state, natural.clock + 1, checksum(inputs.data), natural.step_size)
    return jax.tree.map(jnp.subtract, natural, after)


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
def draw(plan: Plan, inputs: Inputs, q: Q, key: Array) -> tuple[dict[str, Array], Any]:
    """Draw constrained values, and their log density under q."""
    total = Draw({}, {}, 0.0)
    # The field comes before the outer latents in a sweep, and after them in a draw.
    for block, subkey in zip(
        plan.blocks[::-1], jax.random.split(key, len(plan.blocks)), strict=True
    ):
        free, values, log_q = block.sample(inputs, q, subkey, total)
        total = Draw(
            {**total.free, **free}, {**total.values, **values}, total.log_q + log_q
        )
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
        values, _ = draw(plan, inputs, q, key)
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
