"""Every public name and signature. A line may be added or extended, but never lost."""

import inspect
from operator import attrgetter

import pytest

import cvi
from tests.results.saved.cases import CASES, FOLDER

PACKAGE = """
CVI(model, *, families=None, blocks=None, step_size=None, max_steps=1000, \
num_starts=None, correct=True, effective_draws=None, init=None, mesh=None, rows=None, \
progress_bar=True)
AutoCVI(model, *, prefix='auto', families=None, blocks=None)
Fit
NaturalGradient(step_size=1.0, *, adam_step_size=0.05)
explain(model, *args, **kwargs)
families
load(path, model, *, families=())
"""
FAMILIES = """
Bernoulli()
Beta()
Categorical(size)
Dirichlet(size)
Family()
Gamma()
InverseGamma()
InverseWishart(size)
MultivariateNormal(size)
Normal()
VonMises()
VonMisesFisher(size)
VonMisesFisherDistribution(loc, concentration, *, validate_args=None)
Wishart(size)
"""
MEMBERS = {
    "CVI": """
        model
        families
        blocks
        step_size
        max_steps
        num_starts
        correct
        effective_draws
        init
        mesh
        rows
        progress_bar
        run(rng_key, *args, **kwargs)
    """,
    "AutoCVI": """
        __call__(*args, **kwargs)
        median(params)
        quantiles(params, quantiles)
        sample_posterior(rng_key, params, *args, sample_shape=(), **kwargs)
        to_fit(rng_key, params, *args, **kwargs)
    """,
    "NaturalGradient": """
        init(params)
        update(g, state, value=None)
        eval_and_update(fn, state, *args, **kwargs)
        eval_and_stable_update(fn, state, *args, **kwargs)
        get_params(state)
    """,
    "Fit": """
        elbo
        elbo_trace
        num_steps
        history
        converged
        log_evidence
        log_evidence_error
        diagnostics
        plan
        guide
        params
        sample(rng_key, num_samples=1000, *, return_sites=None)
        marginal(site)
        predict(rng_key, *args, num_samples=1000, return_sites=None, **kwargs)
        log_likelihood(rng_key, *args, num_samples=1000, **kwargs)
        summary(var_names=None, *, prob=0.9, coords=None, dims=None)
        print_summary(prob=0.9, exclude_deterministic=None, *, var_names=None, \
coords=None, dims=None)
        to_arviz(rng_key=None, num_samples=1000, *, log_likelihood=True, prior=False, \
prior_predictive=False, posterior_predictive=False, coords=None, dims=None, \
return_sites=None)
        to_nuts(**kwargs)
        plot_convergence()
        save(path)
    """,
    "families.Family": """
        support
        event_dim
        for_event(event_shape, support=None)
        initial()
        statistics(x)
        log_partition(eta)
        conjugate(m)
        contains(eta)
        distribution(eta)
        expectation(eta)
        natural(m)
        moments(m)
        entropy(eta)
        kl(eta, other)
        fisher_vector_product(eta, v)
        inverse_fisher_vector_product(eta, v)
        natural_gradient(objective, eta)
        mirror_step(eta, gradient, step_size)
        sample(key, eta, sample_shape=())
    """,
    "families.VonMisesFisherDistribution": """
        arg_constraints
        reparametrized_params
        support
        mean
        sample(key, sample_shape=())
        log_prob(value)
        entropy()
    """,
}
# What a fit hands back, with the type of each attribute.
RETURNED = {
    "elbo": float,
    "elbo_trace.shape": tuple,
    "num_steps": int,
    "converged": bool,
    "log_evidence": float,
    "log_evidence_error": float,
    "params": dict,
    "diagnostics.verdict": str,
    "diagnostics.reason": str,
    "diagnostics.remedy": str,
    "diagnostics.pareto_k": float,
    "diagnostics.ess": float,
    "plan.latents": tuple,
    "plan.factors": tuple,
    "plan.notes": tuple,
}


def lines(table):
    return {
        line.split("(")[0].strip(): line.strip() for line in table.strip().split("\n")
    }


def described(owner, name, line):
    """A member as the tables write it: with its arguments if `line` has any."""
    member = getattr(owner, name, None)
    if "(" not in line:
        return (
            name if name in members(owner) and not inspect.isroutine(member) else None
        )
    parameters = [
        x.replace(annotation=x.empty)
        for x in inspect.signature(member).parameters.values()
        if x.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def members(owner):
    """The public names of a module, or those that the library gives a class."""
    if inspect.ismodule(owner):
        return set(owner.__all__)
    ours = [kind for kind in owner.__mro__ if kind.__module__.startswith("cvi.")]
    names = {n for kind in ours for n in (*vars(kind), *inspect.get_annotations(kind))}
    return {name for name in names if not name.startswith("_") or name == "__call__"}


def found(owner, table):
    return {name: described(owner, name, line) for name, line in lines(table).items()}


@pytest.mark.parametrize(
    ("module", "table"),
    [(cvi, PACKAGE), (cvi.families, FAMILIES)],
    ids=["cvi", "families"],
)
def test_a_module_exports_these_names(module, table):
    assert found(module, table) == lines(table)
    assert members(module) == set(lines(table))


@pytest.mark.parametrize("name", MEMBERS)
def test_a_class_has_these_members(name):
    kind, table = attrgetter(name)(cvi), MEMBERS[name]
    assert found(kind, table) == lines(table)
    assert members(kind) == set(lines(table))


@pytest.mark.parametrize(
    "name", [name for name in lines(FAMILIES) if f"families.{name}" not in MEMBERS]
)
def test_a_family_has_the_members_of_every_family(name):
    kind, table = getattr(cvi.families, name), MEMBERS["families.Family"].rstrip()
    table += "\nfrom_distribution(distribution)"
    table += "\nsize" * ("size" in lines(FAMILIES)[name])
    assert found(kind, table) == lines(table)


@pytest.mark.parametrize("loaded", [False, True], ids=["fitted", "loaded"])
def test_a_fit_hands_back_these_objects(loaded):
    case = CASES["dual"]
    fit = case.load(FOLDER / "1" / "dual.npz") if loaded else case.fit()
    wrong = [n for n, t in RETURNED.items() if not isinstance(attrgetter(n)(fit), t)]
    assert wrong == []
    assert fit.plan.latents[0]._fields == ("latent", "block", "family", "why")
    assert fit.plan.factors[0]._fields == ("factor", "method", "why")
    assert type(cvi.explain(case.model, *case.arguments)) is type(fit.plan)
    assert str(fit.diagnostics).startswith("Verdict: exact. ")
    assert " ".join(fit.history) == "start step elbo step_size seconds kept"
