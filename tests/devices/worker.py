"""Fits on a mesh, in a process of their own; each result is a line of JSON."""

import json
import math
import os
import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import cvi
from cvi.devices.processes import join_rows
from cvi.devices.sharded import is_sharded, line
from cvi.plan.choose import Choices
from models import large

HEARTBEAT = 20
COLLECTIVE = (
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)"
    r"(?:-start)?\("
)


def mixture(y):
    weight = numpyro.sample("weight", dist.Dirichlet(jnp.ones(2)))
    loc = numpyro.sample("loc", dist.Normal(jnp.array([-1.0, 1.0]), 3).to_event(1))
    with numpyro.plate("row", len(y)):
        label = numpyro.sample("label", dist.Categorical(weight))
        numpyro.sample("y", dist.Normal(loc[label], 1), obs=y)


def fieldless(group, y):
    rate = numpyro.sample("rate", dist.HalfCauchy(jnp.ones(3)).to_event(1))
    scale = numpyro.sample("scale", dist.HalfCauchy(1))
    numpyro.sample("y", dist.StudentT(4, rate[group], scale), obs=y)


def case(name, n):
    rng = np.random.default_rng(0)
    group, x = rng.integers(70, size=n), rng.normal(size=(n, 3))
    if name == "logistic":  # Wide enough for the Gram matrix to be chunked.
        x = rng.normal(size=(n, 55))
        return large.logistic, {"x": x, "y": rng.logistic(size=n) < x[:, 0]}
    if name == "glmm":
        y = rng.logistic(size=n) < x[:, 0] + rng.normal(size=70)[group]
        return large.glmm, {"n_groups": 70, "group": group, "x": x, "y": y}
    if name == "mixture":
        return mixture, {"y": x[:, 0] + 2.0 * (group < 25)}
    return fieldless, {"group": group % 3, "y": x[:, 0] + 1 + group % 3}


def say(name, result):
    print("\n" + json.dumps([name, result]), flush=True)


def run(model, data, seed=0, **options):
    if model is mixture:  # Coordinate ascent, on one device as on a mesh.
        options["blocks"] = [("weight",)]
    fitter = cvi.CVI(model, num_starts=2, progress_bar=False, **options)
    return fitter.run(jax.random.key(seed), **data)


def gap(fit, other):
    a, b = (x.sample(jax.random.key(1), 100) for x in (fit, other))
    assert a.keys() == b.keys() and fit.num_steps == other.num_steps
    gaps = [abs(fit.elbo - other.elbo), *(abs(a[k] - b[k]).max() for k in a)]
    return float(np.max(gaps))


def inspect_step(model, data, mesh):
    """What a step sends between devices, and the arrays that it leaves in shards."""
    with jax.enable_x64(True):
        rng = np.random.default_rng(0)
        route, _ = cvi.CVI(model, mesh=mesh)._read(((), data), rng)
        _, program, inputs, *_ = route(Choices())
        q = {b.name: b.start(inputs, rng, 0) for b in program.engine.blocks}
        state = program.one_pass.place(program.engine.begin(q))
        arguments = (inputs, state, np.zeros((len(q), 2), np.uint32), 1.0)
        compiled = program.one_pass.program.lower(*arguments).compile()
        with jax.transfer_guard_device_to_host("disallow"):
            state, _ = compiled(*arguments)
    text = compiled.as_text()
    collectives = re.findall(COLLECTIVE, text)
    shapes = re.findall(r"\[[\d,]*\]", "".join(result for result, _ in collectives))
    local = filter(is_sharded, jax.tree.leaves(state, is_leaf=is_sharded))
    return {
        "collectives": sorted({kind for _, kind in collectives}),
        "sent": sum(math.prod(map(int, re.findall(r"\d+", x))) for x in shapes),
        "host": re.findall(
            r'target="\S*callback| (?:in|out)feed\(|host_transfer', text
        ),
        "shards": [len(x.padded.addressable_shards[0].data) for x in local],
    }


def one_process(name, *sizes):
    jax.config.update("jax_num_cpu_devices", 2)
    mesh = jax.make_mesh((1, 2), ("a", "b"))
    cases = [case(name, int(n)) for n in sizes]
    say("steps", [inspect_step(*each, mesh) for each in cases])
    say("gap", gap(run(*cases[0], mesh=mesh), run(*cases[0])))


def connect(address, process, devices=1):
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        address,
        2,
        process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=HEARTBEAT,
    )
    return jax.make_mesh((jax.device_count(),), ("rows",))


def mine(data, process, cut):
    part = slice(cut, None) if process else slice(cut)
    return {name: x[part] if np.ndim(x) else x for name, x in data.items()}


def two_processes(address, process, name, path):
    """Fit and save; then lose process 0 or 1 in the middle of another fit."""
    process = int(process)
    mesh, (model, data) = connect(address, process), case(name, 1001)
    local = mine(data, process, 700)
    fit = run(model, local, mesh=mesh)
    fit.save(f"{path}{process}")
    say("gap", gap(fit, run(model, data)))
    again = run(model, local, mesh=mesh, init=cvi.load(f"{path}{process}", model))
    say("resumed", [fit.elbo_trace.tolist(), again.elbo_trace.tolist()])
    if process == (name == "glmm"):

        def die(*_):
            say("died", True)
            os._exit(9)

        cvi.infer.progress.tqdm.update = die
    run(model, local, mesh=mesh)
    say("outlived", True)


def weighted(x, y, weight=1.0, centre=lambda x: x):
    w = numpyro.sample("w", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(w * centre(x), weight**-0.5), obs=y)


def refusals(address, process):
    process = int(process)
    mesh = connect(address, process, devices=2)
    rows = np.arange(22.0).reshape(11, 2)
    for cut in (0, 1, 9):
        local = mine({"x": rows}, process, cut)["x"]
        with jax.enable_x64(True):
            joined = join_rows(local, np.array([cut, 11 - cut]), line(mesh))
            say(f"join {cut}", np.array_equal(joined, rows))
    x, y = np.random.default_rng(0).normal(size=(2, 10))
    whole = {"x": x, "y": y, "weight": np.full(10, 2.0)}
    data = mine({"x": x, "y": y}, process, 5)
    equal = mine(whole, process, 5)
    centred = partial(weighted, centre=lambda x: x - jnp.mean(x))
    attempts = {
        "same": lambda: run(weighted, whole, mesh=mesh),
        "ambiguous": lambda: run(weighted, equal, mesh=mesh),
        "scalar": lambda: run(weighted, data | {"weight": 1.0 + process}, mesh=mesh),
        "key": lambda: run(weighted, data, process, mesh=mesh),
        "numpy": lambda: run(partial(weighted, centre=np.sort), data, mesh=mesh),
        "captured": lambda: run(
            partial(weighted, centre=lambda x: x - data["x"].mean()), data, mesh=mesh
        ),
        "nan": lambda: run(
            weighted, data | {"y": data["y"] * (np.nan if process else 1)}, mesh=mesh
        ),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
        except ValueError as error:
            say(name, str(error))
    fit = run(centred, equal, mesh=mesh, rows=("x", "y", "weight"))
    posterior = fit.marginal("w")
    precision = 1 + 2 * np.sum((x - x.mean()) ** 2)
    mean = 2 * (x - x.mean()) @ y / precision
    errors = posterior.loc - mean, posterior.scale - precision**-0.5
    say("named", float(np.abs(errors).max()))
    say("predicted", fit.predict(jax.random.key(0), x, None, num_samples=3)["y"].shape)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
