"""Adaptive importance sampling of the outer latents, starting from q(θ)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from numpyro.distributions import Cauchy, HalfCauchy

from cvi.devices.compile import jit
from cvi.engine.proposal import Proposal
from cvi.engine.weights import SOUND_K, Weights, heavy_tails, weigh
from cvi.messages.batching import batch_size, batched
from cvi.messages.block import Inputs, Q
from cvi.messages.field import FIELD
from cvi.messages.gaussian import Gaussian
from cvi.messages.hierarchy import Level, fit_centring, moments
from cvi.messages.joint import OUTER, Joint
from cvi.messages.probe import Probe, probe

WORK = 5e8  # The effort of one round, unless the dimension calls for more.
MAX_POINTS = 4096
MAX_ROUNDS = 6
WANTED_ESS = 1500
FIELD_DRAWS = 4096  # In one round.
MAX_DRAWN_FIELD = 3000  # A larger field is never held as draws.
MAX_LONE_FIELD = 500  # The same without θ, where one Gaussian costs far less to hold.
MAX_STORED = 4_000_000  # The numbers in one round's precision factors.


@dataclass(frozen=True)
class Effort:
    points: int  # Values of θ in one round.
    draws: int  # Of the field at each.
    batch: int


def effort(joint: Joint, inputs: Inputs) -> Effort:
    size, field = joint.outer.size, joint.field
    likelihoods = field.likelihoods if field else ()
    rows = sum(x.rows for x in likelihoods)
    work = joint.work + (inputs.layout[FIELD].cost / 4 if field else 0)
    least = 8 * 4 ** min(size, 3.5)
    points = power_of_two(np.clip(WORK / work, least, MAX_POINTS)) if size else 1
    draws = 0
    if field and field.packing.size <= (MAX_DRAWN_FIELD if size else MAX_LONE_FIELD):
        draws = max(FIELD_DRAWS // points, 1)
        if not size:
            draws = power_of_two(np.clip(WORK / (joint.cost.work + 1), 64, 1024))
    width = max(joint.cost.width, 2 * joint.evaluations, draws * rows // 4)
    return Effort(points, draws, min(points, power_of_two(batch_size(width))))


def power_of_two(x: float) -> int:
    return 2 ** int(np.log2(x))


def compile_probe(joint: Joint) -> Callable[..., Probe]:
    def probes(inputs: Inputs, q: Q, theta: Any, noise: Any, tilted: bool) -> Probe:
        return batched(
            lambda x: probe(joint, inputs, q, *x, tilted), (theta, noise), len(theta)
        )

    return jit(probes, joint.work, static_argnums=4)


def height(found: Probe, corrected: bool) -> np.ndarray:
    """The bound at each θ, with or without the tilt's correction."""
    bound = np.asarray(found.bound)
    return bound + np.asarray(found.tilt.gap) if corrected and found.tilt else bound


@dataclass
class Sample:
    """Probes of θ from a growing mixture of proposals, all of which count."""

    joint: Joint
    probe: Callable[..., Probe]
    inputs: Inputs
    q: Q
    rng: np.random.Generator
    enough: Callable[[], bool] = lambda: False  # Asked after each batch; it may raise.

    def __post_init__(self) -> None:
        self.effort = effort(self.joint, self.inputs)
        # Without θ, the tilt is needed only if weights on the field turn out unsound.
        self.tilted = bool(self.joint.outer.size) or not self.effort.draws
        self.proposals: list[Proposal] = []
        self.theta = np.zeros((0, self.joint.outer.size))
        self.batches: list[Probe] = []
        self.log_mixture = np.zeros(0)  # The proposals' summed density at each θ.

    def arguments(self, theta: np.ndarray) -> tuple:
        """What `probe` takes for one batch."""
        width = self.joint.field.packing.size if self.joint.field else 0
        noise = self.rng.standard_normal((len(theta), self.effort.draws, width))
        return self.inputs, self.q, theta, noise, self.tilted

    def extend(self, proposal: Proposal) -> None:
        points, draws, batch = vars(self.effort).values()
        theta = proposal.sample(self.rng, points)
        for count, part in enumerate(np.split(theta, points // batch), 1):
            found = jax.block_until_ready(self.probe(*self.arguments(part)))
            stored = (
                sum(x.size for x in jax.tree.leaves(found.precision)) * points / batch
            )
            if draws and stored > MAX_STORED and self.joint.outer.size:
                found = found._replace(precision=None)
            self.batches.append(found)
            if self.enough():
                theta = theta[: count * batch]
                break
        self.proposals.append(proposal)
        earlier = np.logaddexp(self.log_mixture, proposal.log_density(self.theta))
        new = np.logaddexp.reduce([x.log_density(theta) for x in self.proposals])
        self.log_mixture = np.concatenate([earlier, new])
        self.theta = np.concatenate([self.theta, theta])

    def gather(self, part: Callable[[Any], Any]) -> Any:
        parts = jax.device_get([part(batch) for batch in self.batches])
        return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)

    def log_proposal(self) -> np.ndarray:
        return self.log_mixture - np.log(len(self.proposals))

    def target(self, corrected: bool = True) -> np.ndarray:
        """The log density of each θ."""
        return self.gather(lambda p: height(p, corrected))

    def target_at(self, theta: np.ndarray, corrected: bool = True) -> np.ndarray:
        """The same at any points, which do not join the sample."""
        batch = self.effort.batch
        padded = np.resize(theta, (-(-len(theta) // batch), batch, theta.shape[1]))
        found = [height(self.probe(*self.arguments(x)), corrected) for x in padded]
        return np.concatenate(found)[: len(theta)]

    def weights(self, corrected: bool = True) -> Weights:
        return weigh(self.target(corrected) - self.log_proposal())

    def joint_weights(self) -> Weights | None:
        """Weights on each draw of (θ, x), where they differ from those on θ."""
        if self.batches[0].log_weights is None or not self.effort.draws:
            return None
        target = self.gather(lambda p: p.log_weights)
        return weigh((target - self.log_proposal()[:, None]).ravel())

    def gaussian(self) -> Proposal:
        """q(θ) itself."""
        if OUTER not in self.q:
            return Proposal.of(np.zeros(0), np.zeros((0, 0)))
        return Proposal.of(*jax.device_get(self.q[OUTER][:2]))

    def unsure_sds(self, weights: np.ndarray) -> tuple[str, ...]:
        """Find heavy tails, except under a Cauchy prior, which promises no sd."""
        draws, factors = self.gather(lambda p: p.values), self.joint.model.factors
        names = [
            name for name in draws if factors[name].kind not in (Cauchy, HalfCauchy)
        ]
        return heavy_tails({name: draws[name] for name in names}, weights)

    def unweighted(self) -> Weights:
        """The weights that make the sample one from q(θ)."""
        return weigh(self.gaussian().log_density(self.theta) - self.log_proposal())

    def elbo(self) -> float:
        """The ELBO of q, cut off where the model has no density."""
        gain = self.gather(lambda p: p.bound) - self.gaussian().log_density(self.theta)
        finite = np.isfinite(gain)
        weights = self.unweighted().values[finite]
        if not (mass := weights.sum()) > 0:
            return -np.inf
        return float(gain[finite] @ weights / mass + np.log(mass))

    def recentre(self) -> tuple[Inputs, Q]:
        """Refit the centring of each effect, and restate q(θ) in its terms."""
        weights = self.weights().truncated()
        used = weights > 0
        weights, free = weights[used], self.joint.outer.unpack(self.theta[used])
        centring = {}
        for name, level in self.gather(lambda p: p.levels).items():
            level = Level(*(x[used] for x in level))
            centring[name] = fit_centring(level, weights)
            mean, variance = moments(level.loc, level.variance, centring[name])
            free[name] = (level.value - mean) / np.sqrt(variance)
        theta = np.column_stack([x.reshape(len(weights), -1) for x in free.values()])
        mean = weights @ theta
        sd = np.sqrt(weights @ (theta - mean) ** 2) / 2
        inputs = self.inputs._replace(layout={**self.inputs.layout, OUTER: centring})
        return inputs, {**self.q, OUTER: Gaussian(mean, np.diag(sd), np.log(sd).sum())}

    def adapt(self, rounds: int) -> None:
        """Add rounds until the weights are sound and many, or show no sign of that."""
        size = self.joint.outer.size
        if not self.proposals:
            self.extend(self.gaussian().stretched())
        while len(self.proposals) < rounds and self.wants_more():
            proposal = self.proposals[-1]
            self.extend(
                proposal.refit(self.theta, self.weights()) if size else proposal
            )

    def with_tilt(self) -> "Sample":
        if self.tilted or self.batches[0].log_weights is None:
            return self
        sample = replace(self)
        sample.tilted = True
        sample.adapt(rounds=1)
        return sample

    def wants_more(self) -> bool:
        on_theta, on_both = self.weights(), self.joint_weights()
        if not self.joint.outer.size:
            return bool(on_both and not on_both.even and 20 < on_both.ess < WANTED_ESS)
        if len(self.proposals) >= 3 and on_theta.ess < 10:
            return False
        if on_theta.pareto_k > SOUND_K - 0.1:
            return True
        if self.effort.points == MAX_POINTS and self.unsure_sds(on_theta.values):
            return True
        if on_both and on_both.ess > 0.05 * len(on_both.values):
            return on_both.pareto_k >= SOUND_K or on_both.ess < WANTED_ESS
        return on_theta.ess < min(0.6 * self.effort.points, WANTED_ESS)
