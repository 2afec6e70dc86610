"""Minimal exponential families and their geometry."""

from cvi.families.categorical import Bernoulli, Categorical
from cvi.families.dirichlet import Beta, Dirichlet
from cvi.families.family import Family
from cvi.families.gamma import Gamma, InverseGamma
from cvi.families.multivariate_normal import MultivariateNormal
from cvi.families.normal import Normal
from cvi.families.sphere import VonMisesFisherDistribution
from cvi.families.von_mises import VonMises, VonMisesFisher
from cvi.families.wishart import InverseWishart, Wishart

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Dirichlet",
    "Family",
    "Gamma",
    "InverseGamma",
    "InverseWishart",
    "MultivariateNormal",
    "Normal",
    "VonMises",
    "VonMisesFisher",
    "VonMisesFisherDistribution",
    "Wishart",
]
