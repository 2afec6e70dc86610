"""Posteriors from posteriordb (github.com/stan-dev/posteriordb, BSD 3-Clause).

The models follow its Stan programs. The data are read from a checkout, given by path.
"""

import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from models import posteriordb_extra as extra
from models import posteriordb_suite as suite
from models.posteriordb_suite import Data


@dataclass(frozen=True)
class Posterior:
    """A model, and the way from posteriordb's data to its keyword arguments."""

    name: str  # posteriordb's: the data set, a hyphen, the model.
    model: Callable[..., None]
    prepare: Callable[[Data], Data]
    funnels: tuple[str, ...] = ()  # Sites that a reference run must non-centre.

    def load(self, checkout: Path) -> Data:
        """Return the model's keyword arguments."""
        raw = read(checkout, f"data/data/{self.name.split('-')[0]}")
        return self.prepare(
            {
                k: np.array(v, float) if isinstance(v, list) else v
                for k, v in raw.items()
            }
        )

    def reference_draws(self, checkout: Path) -> dict[str, np.ndarray]:
        """Return posteriordb's own draws by Stan's scalar names, chains joined."""
        chains = read(checkout, f"reference_posteriors/draws/draws/{self.name}")
        return {k: np.concatenate([chain[k] for chain in chains]) for k in chains[0]}


def read(checkout: Path, entry: str) -> Any:
    """Parse one zipped JSON file of the database."""
    path = Path(checkout) / "posterior_database" / f"{entry}.json.zip"
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(path.stem))


def pick(*keys: str) -> Callable[[Data], Data]:
    """Make a data preparer that passes the named fields through unchanged."""
    return lambda d: {key: d[key] for key in keys}


SUITE = {
    "eight_schools": Posterior(
        "eight_schools-eight_schools_noncentered",
        suite.eight_schools,
        pick("sigma", "y"),
    ),
    "kidiq": Posterior(
        "kidiq-kidscore_interaction", suite.kidiq, pick("mom_hs", "mom_iq", "kid_score")
    ),
    "earnings": Posterior(
        "earnings-earn_height", suite.earnings, pick("height", "earn")
    ),
    "diamonds": Posterior("diamonds-diamonds", suite.diamonds, suite.diamonds_data),
    "sblrc": Posterior("sblrc-blr", suite.sblrc, lambda d: {"x": d["X"], "y": d["y"]}),
    "kilpisjarvi": Posterior(
        "kilpisjarvi_mod-kilpisjarvi", suite.kilpisjarvi, suite.kilpisjarvi_data
    ),
    "arK": Posterior("arK-arK", suite.ar_k, lambda d: {"order": d["K"], "y": d["y"]}),
    "garch": Posterior(
        "garch-garch11",
        suite.garch,
        lambda d: {"sigma1": np.array(d["sigma1"]), "y": d["y"]},
    ),
    "gp_pois": Posterior(
        "gp_pois_regr-gp_pois_regr",
        suite.gp_pois,
        lambda d: {"x": d["x"], "k": d["k"].astype(int)},
    ),
    "gauss_mix": Posterior(
        "low_dim_gauss_mix-low_dim_gauss_mix", suite.gauss_mix, pick("y")
    ),
    "hmm": Posterior("hmm_example-hmm_example", suite.hmm, pick("y")),
    "wells": Posterior(
        "wells_data-wells_dae_inter_model", suite.wells, suite.wells_data
    ),
    "radon": Posterior(
        "radon_all-radon_variable_intercept_slope_centered",
        suite.radon,
        suite.radon_data,
    ),
    "radon_nc": Posterior(
        "radon_mn-radon_hierarchical_intercept_noncentered",
        suite.radon_nc,
        lambda d: {**suite.radon_data(d), "log_uranium": d["log_uppm"]},
    ),
    "election88": Posterior(
        "election88-election88_full",
        suite.election88,
        suite.election88_data,
        tuple(suite.ELECTION_LEVELS),
    ),
    "seeds": Posterior("seeds_data-seeds_model", suite.seeds, suite.seeds_data, ("b",)),
    "glmm_poisson": Posterior(
        "GLMM_Poisson_data-GLMM_Poisson_model",
        suite.glmm_poisson,
        lambda d: {"year": d["year"], "count": d["C"].astype(int)},
    ),
    "irt": Posterior("irt_2pl-irt_2pl", suite.irt, lambda d: {"y": d["y"].astype(int)}),
    "rats": Posterior("rats_data-rats_model", suite.rats, suite.rats_data),
    "lotka_volterra": Posterior(
        "hudson_lynx_hare-lotka_volterra",
        suite.lotka_volterra,
        suite.lotka_volterra_data,
    ),
}

EXTRA = {
    "arma": Posterior("arma-arma11", extra.arma, pick("y")),
    "drive": Posterior(
        "bball_drive_event_0-hmm_drive_0", extra.drive, pick("alpha", "u", "v")
    ),
    "dogs": Posterior("dogs-dogs", extra.dogs, extra.dogs_data),
    "dugongs": Posterior(
        "dugongs_data-dugongs_model",
        extra.dugongs,
        lambda d: {"age": d["x"], "length": d["Y"]},
    ),
    "mesquite": Posterior(
        "mesquite-logmesquite", extra.regression, extra.mesquite_data
    ),
    "nes": Posterior("nes2000-nes", extra.regression, extra.nes_data),
    "surgical": Posterior(
        "surgical_data-surgical_model", extra.surgical, extra.surgical_data, ("b",)
    ),
    "pilots": Posterior("pilots-pilots", extra.pilots, extra.pilots_data, ("a", "b")),
    "radon_county": Posterior(
        "radon_mod-radon_county", extra.radon_county, extra.radon_county_data
    ),
    "site_counts": Posterior(
        "GLMM_data-GLMM1_model", extra.site_counts, extra.site_counts_data
    ),
    "lsat": Posterior("lsat_data-lsat_model", extra.lsat, extra.lsat_data),
}
