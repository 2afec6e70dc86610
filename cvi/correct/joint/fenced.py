"""Weigh a Gaussian field that is fenced in by bounds, which q leaves out.

Chains would fare badly against so many walls. So each θ tries several draws of its
field, and keeps one of those within the bounds. As that also moves θ, its proposal is
fitted to the weights first: on the latents' own scales, where scales and their order
have neither long tails nor curved ridges.
"""

import numpy as np
from scipy.special import logsumexp

from cvi.correct.correction import AIM, DRAWS_PER_EFFECTIVE, Corrector
from cvi.correct.joint.outcome import Outcome, as_draws
from cvi.correct.joint.view import MAX_BATCH, View
from cvi.correct.kernels import COUNT, Kernels
from cvi.correct.space import Points, Space, join_draws, log_normal
from cvi.correct.weights import MAX_HALO, Sample, draw

TRIES = 8  # They share a factorisation, and together cost about as much again.
ROUNDS = 3  # Of fitting the proposal. Each takes it a few sds further along a ridge.


def is_fenced_in(view: View) -> bool:
    joint = view.maps.joint
    fenced = joint.field and joint.field.fenced and not joint.field.likelihoods
    few = 0 < joint.outer.size <= MAX_HALO
    latents = [joint.model.latents[name] for name in joint.outer.names]
    direct = all(x.shape == x.free_shape and not x.bounds for x in latents)
    return bool(
        fenced
        and few
        and direct
        and not (joint.members or joint.effects)
        and view.lossless
    )


def with_tries(view: View, rng: np.random.Generator) -> Space:
    """θ alone. Its density is the tries' mean weight, and one is kept by weight."""
    whole, size = view.whole(), len(view.outer.mean)

    def evaluate(noise: np.ndarray) -> Points:
        rows, inner = np.arange(len(noise)), whole.size - size
        tries = rng.standard_normal((len(noise), TRIES * inner))
        points = view.point(np.hstack([noise, tries]))
        logs, values = view.call(view.maps.tried, points, whole.batch)
        logs = logs - log_normal(tries.reshape(-1, inner)).reshape(logs.shape)
        kept = np.argmax(logs + rng.gumbel(size=logs.shape), axis=1)
        density = logsumexp(logs, axis=1) - np.log(TRIES) + view.outer.log_det
        return Points(
            noise, density, {name: x[rows, kept] for name, x in values.items()}
        )

    return Space(size, size, 2 * whole.work, whole.batch, evaluate, width=whole.size)


def weigh_fenced(view: View, corrector: Corrector) -> Outcome | None:
    """None if too few draws lie within the bounds."""
    space, rng = with_tries(view, corrector.rng), corrector.rng

    def more(kernels: Kernels, count: float) -> Sample:
        x = kernels.sample(rng, (int(count) // space.batch + 1) * space.batch)
        theta, log_jacobian = view.call(view.maps.unplace, x, MAX_BATCH)
        inside, (mean, root, log_det) = np.isfinite(log_jacobian), view.outer
        noise = np.linalg.solve(root, np.where(inside[:, None], theta - mean, 0).T).T
        found = []
        for part in np.split(noise, len(x) // space.batch):
            found.append(space.evaluate(part))
            corrector.watch("weights", space.batch * space.work)
        points = join_draws(found)
        density = np.where(inside, points.log_density, -np.inf)
        proposal = kernels.log_density(x) + np.where(inside, log_jacobian, 0) + log_det
        return Sample(points._replace(log_density=density), proposal)

    first = sample = draw(space, rng, AIM, corrector.watch)
    for _ in range(ROUNDS):
        if np.isfinite(sample.posterior.logs).sum() < COUNT:
            return None
        x = [
            sample.points.values[name].reshape(len(sample), -1)
            for name in view.maps.joint.outer.names
        ]
        kernels = Kernels.fit(np.hstack(x), sample.posterior.logs, rng)
        sample = more(kernels, AIM)
    most = min(DRAWS_PER_EFFECTIVE * corrector.aim, corrector.most_stored(space))
    # These draws are dear, so it aims only a little above what the verdict asks for.
    while not (report := corrector.report(space, sample)).meets(
        1.25 * corrector.needed
    ):
        hopeless = sample.posterior.ess * most / len(sample) < corrector.needed
        if hopeless or len(sample) > most:
            break
        sample += more(kernels, len(sample) / 2)
    if not report.meets(corrector.needed):
        return None
    part = as_draws(view.maps.joint, sample.points.values, sample.posterior.values)
    return Outcome(part, report, first.elbo())
