"""How to write each of NumPyro's distributions and constraints.

In a recipe, `{positive}` is any positive expression, `{real:1}` a real one with an
event axis, `{n}` the length of every axis, and `{located}` one of the `PARTS`.
"""

import inspect
from typing import Any, NamedTuple

import numpyro.distributions as dist
from numpyro.distributions import constraints


class Recipe(NamedTuple):
    code: str
    domain: str  # Of the values.
    event: int = 0
    batched: bool = True  # Whether its parameters may have batch axes.


PARTS = {
    "located": tuple(
        f"dist.{name}({{real}}, {{positive}})"
        for name in ("Normal", "Normal", "Logistic", "Cauchy", "Laplace")
    ),
    "lasting": (
        "dist.Exponential({positive})",
        "dist.Weibull({positive}, {positive})",
        "dist.LogNormal({real}, {positive})",
        "dist.Normal({real}, {positive})",
    ),
    "counting": ("dist.Poisson({positive})", "dist.Geometric({unit})"),
    "gamma": ("dist.Gamma({positive}, {positive})",),
    "torus": ("dist.SineBivariateVonMises({unit}, {unit}, {high}, {high}, {low})",),
    "spread": (
        "scale_tril={triangle}",
        "covariance_matrix={covariance}",
        "precision_matrix={covariance}",
    ),
    "wishart": (
        "{n} + {high}, scale_tril={triangle}",
        "{n} + {high}, scale_matrix={covariance}",
        "{n} + {high}, rate_matrix={covariance}",
    ),
    "dependence": (
        "correlation_matrix={correlation}",
        "correlation_cholesky={unit_rows}",
    ),
    "total": ("3", "{trials}"),
    "elementwise": (
        "transforms.AffineTransform({real}, {positive})",
        "transforms.ExpTransform()",
        "transforms.SigmoidTransform()",
        "transforms.SoftplusTransform()",
        "[transforms.ExpTransform(), transforms.PowerTransform({positive})]",
    ),
    "linear": (
        "transforms.LowerCholeskyAffine({real:1}, {triangle})",
        "transforms.RecursiveLinearTransform({real:2} / 4)",
        "transforms.PermuteTransform(np.arange({n})[::-1])",
        "transforms.DiscreteCosineTransform()",
        "transforms.HaarTransform()",
    ),
}

# The arguments of the classes that their `arg_constraints` do not describe well enough.
ARGUMENTS = {
    "BetaBinomial": Recipe("{positive}, {positive}, {total}", "count"),
    "BinomialLogits": Recipe("{real}, {total}", "count"),
    "BinomialProbs": Recipe("{unit}, {total}", "count"),
    "CAR": Recipe("{real:1}, {unit}, {positive}, ring({n})", "real", 1),
    "CategoricalLogits": Recipe("{real:1}", "label"),
    "CategoricalProbs": Recipe("{simplex}", "label"),
    "CirculantNormal": Recipe(
        "{real:1}, covariance_rfft=jnp.asarray({positive:1})[..., : {n} // 2 + 1]",
        "real",
        1,
    ),
    "DirichletMultinomial": Recipe("{positive:1}, 3", "tally", 1),
    "DiscreteUniform": Recipe("0, {total}", "count"),
    "DoublyTruncatedPowerLaw": Recipe("{positive}, {low}, {high}", "inner"),
    "EulerMaruyama": Recipe(
        "np.arange({n}) / 4, lambda x, t: (-x, 0.5), {located}", "real", 1, False
    ),
    "ExpandedDistribution": Recipe("{located}, ()", "real", 0, False),
    "FoldedDistribution": Recipe("{located}", "positive"),
    "GaussianCopula": Recipe("{located}, {dependence}", "real", 1, False),
    "GaussianCopulaBeta": Recipe("{high:1}, {high:1}, {dependence}", "unit", 1, False),
    "GaussianRandomWalk": Recipe("{positive}, {n}", "real", 1),
    "GaussianStateSpace": Recipe("{n}, {real:2} / 4, {spread}", "real", 2, False),
    "HurdleLogits": Recipe("{counting}, {real}", "count"),
    "HurdleProbs": Recipe("{counting}, {unit}", "count"),
    "ImproperUniform": Recipe("constraints.real, (), ()", "real"),
    "Independent": Recipe("dist.Normal({real:1}, {positive:1}), 1", "real", 1),
    "IntervalCensoredDistribution": Recipe("{lasting}, False, {mask}", "pair", 1),
    "InverseWishart": Recipe("{wishart}", "covariance", 2),
    "InverseWishartCholesky": Recipe("{wishart}", "triangle", 2),
    "LKJ": Recipe("{n}, {positive}", "correlation", 2),
    "LKJCholesky": Recipe("{n}, {positive}", "unit_rows", 2),
    "LeftCensoredDistribution": Recipe("{lasting}, {mask}", "inner"),
    "LeftTruncatedDistribution": Recipe("{located}, {low}", "inner"),
    "LeftTruncatedGamma": Recipe("{gamma}, {low}", "inner"),
    "Levy": Recipe("{low}, {positive}", "inner"),
    "LogUniform": Recipe("{low}, {high}", "inner"),
    "LowerTruncatedPowerLaw": Recipe("-1 - {positive}, {low}", "inner"),
    "MaskedDistribution": Recipe("{located}, {mask}", "real"),
    "MatrixNormal": Recipe("{real:2}, {triangle}, {triangle}", "real", 2),
    "MixtureGeneral": Recipe(
        "dist.Categorical(logits={real:1}[:2]), [{located}, {located}]",
        "real",
        batched=False,
    ),
    "MixtureSameFamily": Recipe(
        "dist.Categorical({simplex}), dist.Normal({real:1}, {positive:1})", "real"
    ),
    "MultinomialLogits": Recipe("{real:1}, 3", "tally", 1),
    "MultinomialProbs": Recipe("{simplex}, 3", "tally", 1),
    "MultivariateNormal": Recipe("{real:1}, {spread}", "real", 1),
    "OrderedLogistic": Recipe("{real}, {ordered}", "count"),
    "Pareto": Recipe("{low}, {positive}", "inner"),
    "RightCensoredDistribution": Recipe("{lasting}, {mask}", "inner"),
    "RightTruncatedDistribution": Recipe("{located}, {high}", "inner"),
    "RightTruncatedGamma": Recipe("{gamma}, {high}", "inner"),
    "SineBivariateVonMises": Recipe("{unit}, {unit}, {high}, {high}, {low}", "pair", 1),
    "SineSkewed": Recipe("{torus}, {low:1}[:2]", "pair", 1, False),
    "TransformedDistribution": Recipe("{located}, {elementwise}", "inner"),
    "TruncatedPolyaGamma": Recipe("", "inner"),
    "TwoSidedTruncatedDistribution": Recipe("{located}, {low}, {high}", "inner"),
    "TwoSidedTruncatedGamma": Recipe("{gamma}, {low}, {high}", "inner"),
    "Uniform": Recipe("{low}, {high}", "inner"),
    "Wishart": Recipe("{wishart}", "covariance", 2),
    "WishartCholesky": Recipe("{wishart}", "triangle", 2),
    "ZeroInflatedLogits": Recipe("{counting}, {real}", "count"),
    "ZeroInflatedProbs": Recipe("{counting}, {unit}", "count"),
    "ZeroSumNormal": Recipe("{positive}, ({n},)", "centred", 1, False),
}
EXCLUDED_DISTRIBUTIONS = {
    "Delta": "It has a density at one point alone, so no random value is legal.",
    "Distribution": "It is abstract.",
    "Unit": "It is written as `factor`.",
}
VARIANTS = (
    Recipe("dist.DiscreteUniform(1, 3)", "few"),
    Recipe("dist.Poisson({positive}, is_sparse=True)", "count", 0, False),
    Recipe("dist.Uniform(0, {high})", "inner"),
    Recipe(
        "dist.TransformedDistribution({gamma}, "
        "transforms.AffineTransform({high}, {negative}, constraints.positive))",
        "inner",
    ),
    Recipe("dist.Uniform(0, 1)", "unit"),
    Recipe("dist.TruncatedNormal({real}, {positive}, low=0.0)", "positive"),
    Recipe("dist.HurdleNegativeBinomial2({unit}, {positive}, {high})", "count"),
    Recipe(
        "dist.TransformedDistribution(dist.Normal({real:2}), {linear})",
        "real",
        2,
        False,
    ),
    Recipe(
        "dist.TransformedDistribution(dist.Normal({real:1}), "
        "transforms.OrderedTransform())",
        "ordered",
        1,
    ),
)

# By the name of the class, less its underscore.
CONSTRAINTS = {
    "Boolean": Recipe("boolean", "flag"),
    "Circular": Recipe("circular", "real"),
    "CorrCholesky": Recipe("corr_cholesky", "unit_rows", 2),
    "CorrMatrix": Recipe("corr_matrix", "correlation", 2),
    "Cat": Recipe(
        "cat([constraints.positive, constraints.real], -1, [1, {n} - 1])", "real", 1
    ),
    "GreaterThan": Recipe("greater_than({low})", "positive"),
    "GreaterThanEq": Recipe("greater_than_eq({real})", "real"),
    "IndependentConstraint": Recipe("independent(constraints.positive, 1)", "real", 1),
    "IntegerGreaterThan": Recipe("integer_greater_than(1)", "count"),
    "IntegerInterval": Recipe("integer_interval(1, 3)", "few"),
    "IntegerNonnegative": Recipe("nonnegative_integer", "count"),
    "IntegerPositive": Recipe("positive_integer", "count"),
    "Interval": Recipe("interval({low}, {high})", "positive"),
    "L1Ball": Recipe("l1_ball", "real", 1),
    "LessThan": Recipe("less_than({real})", "real"),
    "LessThanEq": Recipe("less_than_eq({high})", "real"),
    "LowerCholesky": Recipe("lower_cholesky", "triangle", 2),
    "Multinomial": Recipe("multinomial(3)", "tally", 1),
    "Nonnegative": Recipe("nonnegative", "positive"),
    "OpenInterval": Recipe("open_interval({low}, {high})", "positive"),
    "OrderedVector": Recipe("ordered_vector", "ordered", 1),
    "Positive": Recipe("positive", "positive"),
    "PositiveDefinite": Recipe("positive_definite", "covariance", 2),
    "PositiveOrderedVector": Recipe("positive_ordered_vector", "ordered", 1),
    "PositiveSemiDefinite": Recipe("positive_semidefinite", "covariance", 2),
    "Real": Recipe("real", "real"),
    "RealMatrix": Recipe("real_matrix", "real", 2),
    "RealVector": Recipe("real_vector", "real", 1),
    "ScaledUnitLowerCholesky": Recipe("scaled_unit_lower_cholesky", "triangle", 2),
    "Simplex": Recipe("simplex", "simplex", 1),
    "SoftplusLowerCholesky": Recipe("softplus_lower_cholesky", "triangle", 2),
    "SoftplusPositive": Recipe("softplus_positive", "positive"),
    "Sphere": Recipe("sphere", "sphere", 1),
    "UnitInterval": Recipe("unit_interval", "unit"),
    "ZeroSum": Recipe("zero_sum(1)", "centred", 1),
}
EXCLUDED_CONSTRAINTS = {
    "Complex": "Latents are real: `biject_to` gives no density for a complex one.",
    "Dependent": "It is a placeholder.",
    "dependent_property": "It is a placeholder.",
    "ParameterFreeConstraint": "It is abstract.",
    "PositiveDefiniteCirculantVector": "`biject_to` does not know it.",
    "SingletonConstraint": "It is abstract.",
}

# The domain and event axes that stand for a constraint of a parameter or a support.
STANDS_FOR = {
    "Boolean": ("flag", 0),
    "Circular": ("inner", 0),
    "GreaterThanEq": ("positive", 0),
    "IntegerNonnegative": ("count", 0),
    "LowerCholesky": ("triangle", 2),
    "Nonnegative": ("positive", 0),
    "OpenInterval": ("unit", 0),
    "Positive": ("positive", 0),
    "Real": ("real", 0),
    "Simplex": ("simplex", 1),
    "Sphere": ("sphere", 1),
    "UnitInterval": ("unit", 0),
}
NOT_PARAMETERS = ("self", "is_sparse", "validate_args")


def name_of(kind: type) -> str:
    return kind.__name__.lstrip("_")


def domain_of(constraint: Any) -> tuple[str, int]:
    if isinstance(constraint, constraints.independent):
        return domain_of(constraint.base_constraint)[0], constraint.event_dim
    return STANDS_FOR[name_of(type(constraint))]


def recipe_for(kind: Any) -> Recipe | None:
    """The stated recipe of a class, or else one from its `arg_constraints`."""
    recipe = ARGUMENTS.get(kind.__name__)
    if recipe is None:
        parameters = inspect.signature(kind.__init__).parameters
        names = [x for x in parameters if x not in NOT_PARAMETERS]
        try:
            slots = [domain_of(kind.arg_constraints[x]) for x in names]
            code = ", ".join(f"{{{domain}:{event}}}" for domain, event in slots)
            recipe = Recipe(code, *domain_of(kind.support))
        except KeyError:
            return None
    return recipe._replace(code=f"dist.{kind.__name__}({recipe.code})")


def distributions() -> dict[str, Recipe | None]:
    """NumPyro's own list, less the exclusions; None where a recipe is missing."""
    return {
        name: recipe_for(kind)
        for name, kind in inspect.getmembers(dist, inspect.isclass)
        if issubclass(kind, dist.Distribution) and name not in EXCLUDED_DISTRIBUTIONS
    }


def constraint_names() -> set[str]:
    """NumPyro's own list."""
    return {
        name_of(kind)
        for _, kind in inspect.getmembers(constraints, inspect.isclass)
        if issubclass(kind, constraints.Constraint) and kind != constraints.Constraint
    }
