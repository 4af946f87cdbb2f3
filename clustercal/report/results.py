"""A chain together with the pipeline that made it, and what follows from the two."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import chdtrc

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.host.chains import chain_posterior
from clustercal.inference import chains as chain_files
from clustercal.inference.chains import Chain, ChainFile, ChainPaths
from clustercal.inference.fitting import (
    Fit,
    fit_at,
    fit_at_peak,
    gaussian_likelihoods,
    with_errors_from_inside,
)
from clustercal.inference.posterior import Posterior, Prior, Settings
from clustercal.optimise import marginal_errors
from clustercal.parameters import BOOST_VARIANCE, COSMOLOGY_SECTION
from clustercal.report import relation as relations
from clustercal.report.relation import MOST_DRAWS, Assumed, Relation, SurveyTest
from clustercal.statistics.base import STATISTICS, Statistic, statistic_class, statistics_among

MAX_CHAINS = 6  # in one report, which has so many colours
BOOST = "selection_bias--boost"
# The endings of the names of likelihoods that act as priors.
CALIBRATIONS = ("photoz", "_prior")
_STATISTICS = ("clustering", "counts", "lensing")
# The amplitude of each model of masses, and its slopes with richness and with redshift.
_RELATIONS = (
    ("mass_richness--ln_a", "mass_richness--alpha", "mass_richness--beta"),
    ("richness_mass--ln_richness", "richness_mass--mass_slope", "richness_mass--z_slope"),
    ("occupation--log10_m1", "occupation--alpha", "occupation--z_slope"),
    ("richness_model--ln_amplitude", "richness_model--mass_slope", "richness_model--z_slope"),
    ("planck_sz--one_minus_b", "planck_sz--alpha", "planck_sz--beta"),
    ("spt_sz--one_minus_b", "spt_sz--b", "spt_sz--c"),
)
AT_EDGE = "against its prior's edge"
BY_PRIOR = "set by its prior"
# A Gaussian that is cut two standard deviations from its mean has this share within half of one.
_EDGE_SHARE = 0.045
# An observable above this is in Msun. A smaller one is in some power of ten of that.
_IN_MSUN = 1e12


def _mean_and_sd(values: FloatArray, weights: FloatArray) -> tuple[float, float]:
    mean = float(weights @ values)
    return mean, float(np.sqrt(weights @ (values - mean) ** 2))


def prior_role(prior: Prior, values: FloatArray, weights: FloatArray) -> str:
    """Say how a prior shapes these samples of the posterior; nothing if it hardly does."""
    (mean, sd), width = _mean_and_sd(values, weights), prior.quantiles.std()
    if sd > 0.8 * width and abs(mean - prior.quantiles.mean()) < 0.4 * width:
        return BY_PRIOR
    shares = [weights @ (abs(values - edge) < sd / 2) for edge in (prior.low, prior.high)]
    return AT_EDGE if max(shares) > _EDGE_SHARE else ""


@dataclass(frozen=True, eq=False)
class Result:
    """A `chain` with its `posterior`.

    `label` names it in text, and `title`, if set, in legends. `whole` is set in each of several
    `surveys`.
    """

    label: str
    chain: Chain
    posterior: Posterior
    whole: "Result | None" = None
    title: str = ""

    @property
    def legend(self) -> str:
        """The chain's name in a figure."""
        return self.title or self.label

    @property
    def fitted_to(self) -> str:
        """All that the fit used, such as ``clustering + counts + desi_bao``, with ours first."""
        names = self.surveys[0].fitted_statistics
        names = {name for name in names if not re.match(r"survey\d", name)}
        names |= {"outside prior"} if "gaussian_prior" in self.posterior.likelihoods else set()
        return " + ".join(sorted(names, key=lambda name: (name not in _STATISTICS, name)))

    @property
    def centre(self) -> FloatArray:
        """The posterior's mean, as a point."""
        return self._inside(self.chain.mean)

    def _inside(self, points: FloatArray) -> FloatArray:
        """Return points within the ranges, which a file's rounded numbers may just leave."""
        return np.clip(points, self.posterior.lower, self.posterior.upper)

    @cached_property
    def surveys(self) -> list["Result"]:
        """The result as each data file sees it; for one file, the result itself."""
        if self.whole or len(views := self.posterior.surveys) == 1:
            return [self]
        results = []
        for number, view in enumerate(views, 1):
            chain, suffix = replace(self.chain, names=view.names), f", survey {number}"
            results.append(Result(self.label + suffix, chain, view, self, self.legend + suffix))
        return results

    @property
    def file(self) -> ChainFile:
        """The first file of a chain that was read from disk."""
        assert self.chain.file
        return self.chain.file

    @property
    def is_point(self) -> bool:
        """Whether the sampler gave one point, and no samples."""
        return self.chain.sampler in chain_files.POINT_SAMPLERS

    @property
    def has_best_fit(self) -> bool:
        """Whether the sampler has found the peak, so that a figure may show the model there."""
        return self.chain.converged or self.chain.sampler == "maxlike"

    @cached_property
    def fit(self) -> Fit:
        """The peak of the posterior or, for a slow model, the best sample."""
        if self.whole:
            return self.whole.fit
        best = self._inside(self.chain.best)
        if self.chain.converged and not (self.is_point or self.posterior.is_slow):
            with suppress(InputError):
                return fit_at_peak(self.posterior, best)
        return fit_at(self.posterior, best)

    @property
    def p_value(self) -> float:
        """The probability to exceed the best fit's chi-squared."""
        return float(chdtrc(self.fit.dof, self.fit.chi2)) if self.fit.dof > 0 else np.nan

    @cached_property
    def sd(self) -> FloatArray:
        """The posterior's widths or, about a single point, their Gaussian approximation."""
        if self.is_point:
            return with_errors_from_inside(self.posterior, self.fit).error
        return self.chain.sd

    @cached_property
    def moments(self) -> dict[str, tuple[float, float]]:
        """The mean and `sd` of each varied parameter."""
        return {name: (self.chain.mean[k], self.sd[k]) for k, name in enumerate(self.chain.names)}

    @cached_property
    def fisher_sd(self) -> FloatArray:
        """The widths that the posterior would have about its mean, were no prior's edge near."""
        return fit_at(self.posterior, self.chain.mean).error

    @cached_property
    def mismatch(self) -> float:
        """The chain's highest log posterior, less what the pipeline now gives at that point."""
        if self.is_point:
            return 0.0
        best = self._inside(self.chain.best)
        return float(self.chain.log_posterior.max() - self.posterior.log_posterior(best))

    @cached_property
    def draws(self) -> FloatArray:
        """Points of equal weight, spread through the chain, from which to derive quantities."""
        count = 60 if self.posterior.is_slow else 4000 if self.posterior.is_fast else 500
        return self._inside(self.chain.samples[chain_files.even_draws(self.chain.weights, count)])

    @cached_property
    def columns(self) -> tuple[dict[str, FloatArray], FloatArray]:
        """The samples of each parameter and each ``extra_output``; and their weights."""
        chain = self.chain
        others = chain.file.columns[len(chain.names) :] if chain.file else []
        if not (extra := [name for name in others if "--" in name]):
            return dict(zip(chain.names, chain.samples.T, strict=True)), chain.weights
        every, weights = chain.every_column()
        varied = dict(zip(chain.names, every.values(), strict=False))
        return varied | {name: every[name] for name in extra}, weights

    @cached_property
    def derived(self) -> dict[str, tuple[float, float]]:
        """The mean and standard deviation of each ``extra_output`` of a converged chain."""
        if not self.chain.converged:
            return {}
        columns, weights = self.columns
        return {k: _mean_and_sd(x, weights) for k, x in columns.items() if k not in self.moments}

    @cached_property
    def biases(self) -> FloatArray | None:
        """The bias of each sample at each of the `draws`, for a converged model that has them."""
        if not (self.chain.converged and self.posterior.writes("cluster_bias", "bias")):
            return None
        return self.posterior.outputs(self.draws, ("cluster_bias", "bias"))[0]

    @cached_property
    def relation(self) -> Relation | None:
        """The mass-richness relation, for a converged model that has one."""
        if not self.chain.converged:
            return None
        return relations.chain_relation(self.chain, self.posterior, self.draws)

    @property
    def relation_names(self) -> tuple[str, str, str]:
        """The amplitude of the relation, and its slopes with richness and with redshift."""
        given = {*self.posterior.names, *self.posterior.fixed}
        return max(_RELATIONS, key=lambda names: len(given.intersection(names)))

    @cached_property
    def against_shared(self) -> SurveyTest | None:
        """The test of one survey against a relation that it shares with others, if it does."""
        amplitude, names = self.relation_names[0], self.chain.names
        if not (self.whole and self.relation and amplitude in names):
            return None
        column = names.index(amplitude)
        if sum(each.chain.names[column] == amplitude for each in self.whole.surveys) < 2:
            return None
        varied = [name for name in self.relation_names if name in names]
        return relations.survey_test(self.posterior, self.fit, varied, self.relation.centre)

    @property
    def masses_at_pivot(self) -> dict[str, tuple[float, float]]:
        """Ln of the mean mass at the pivot in each definition, with its error; if quotable."""
        from clustercal.report.verdict import require_quotable  # which imports this module

        if self.relation is None:
            return {}
        require_quotable(self.whole or self)
        return self.relation.in_each_definition

    @cached_property
    def corner_masses(self) -> FloatArray:
        """Ln M at the pivot and the ends of the calibrated ranges, indexed [draw, place]."""
        relation = self.relation
        assert relation
        richness = [*relation.richness_range, relation.pivot[0]]
        z = [*relation.z_range, relation.pivot[1]]
        model, draws = self.posterior.model, self.draws[:MOST_DRAWS]
        found = self.posterior.evaluate(draws, lambda at, _: model.masses(at, richness, z).ln_mass)
        return found.reshape(len(draws), -1)

    @cached_property
    def statistics(self) -> list[type[Statistic]]:
        """The class of each statistic that is fitted: ours, and then any of the user's own."""
        ours = statistics_among(self.posterior.likelihoods).values()
        others = (type(each.statistic) for each in self.posterior.setup.likelihoods.values())
        return list(dict.fromkeys([*ours, *others]))

    @property
    def fitted_statistics(self) -> set[str]:
        """The likelihoods' names, with one name for all that measure the same thing."""
        names = (x for x in self.posterior.likelihoods if not x.endswith(CALIBRATIONS))
        return {statistic_class(x).measures if x in STATISTICS else x for x in names}

    def holds_fixed(self, name: str) -> bool:
        """Say whether a parameter is fixed, and not at a mock's true value. One left out is 0."""
        truth, held = self.posterior.data.truth, self.posterior.fixed.get(name, 0.0)
        return name not in self.priors and not (truth and truth.get(name, 0.0) == held)

    @cached_property
    def predictive_p(self) -> dict[str, float]:
        """Each likelihood's chance that data drawn from the posterior fit worse than ours.

        Notes
        -----
        Gelman, Meng & Stern (1996), with chi-squared as the discrepancy. At each point that of
        new data follows its own distribution, so none need be drawn.
        """
        posterior, with_theory = self.posterior, self.posterior.likelihoods_with("theory")
        names = [name for name in posterior.likelihoods_with("chi2") if name in with_theory]
        if not (self.chain.converged and names):
            return {}
        keys = [("data_vector", f"{name}_chi2") for name in names]
        chi2 = posterior.outputs(self.draws[:MOST_DRAWS], *keys)
        sizes = [len(posterior.at_start("data_vector", f"{name}_theory")) for name in names]
        return {name: float(chdtrc(sizes[k], chi2[k]).mean()) for k, name in enumerate(names)}

    @cached_property
    def priors(self) -> dict[str, Prior]:
        """Each parameter's whole prior: that of the files, times any that a module adds."""
        posterior, centre = self.posterior, self.centre
        priors = dict(posterior.priors)
        for name in (x for x in gaussian_likelihoods(posterior) if x.endswith("_prior")):
            if not posterior.writes("data_vector", f"{name}_data"):
                continue
            means = posterior.measured(name)
            widths = marginal_errors(posterior.inverse_covariance(name))
            # Its theory vector is the parameters themselves, which tells which they are.
            matches = np.equal.outer(np.ravel(posterior.predict(centre, name)), centre)
            for row, column in np.argwhere(matches):
                key = posterior.names[column]
                priors[key] = priors[key].times_gaussian(means[row], widths[row])
        return priors

    def prior_share(self, name: str) -> float:
        """Return the share of a parameter's precision that its prior gives: 1 if it is fixed."""
        if name not in self.priors:
            return float(name in self.posterior.fixed)
        return float(self.moments[name][1] ** 2 / self.priors[name].quantiles.var())

    @cached_property
    def roles(self) -> dict[str, str]:
        """How its prior shapes each parameter."""
        chain, priors = self.chain, self.priors
        return {
            name: prior_role(priors[name], values, chain.weights) if chain.converged else ""
            for name, values in zip(chain.names, chain.samples.T, strict=True)
        }

    @property
    def set_by_prior(self) -> list[str]:
        """The parameters that the data hardly constrain."""
        return [name for name, role in self.roles.items() if role == BY_PRIOR]

    @property
    def truth(self) -> dict[str, float]:
        """A mock's true value of each parameter that it shares with the fit, varied or not."""
        truth, split = dict(self.posterior.data.truth), BOOST_VARIANCE.column
        is_split = split in self.priors or self.posterior.fixed.get(split)
        if is_split and split not in truth and truth.get(BOOST):
            # The mock's sigma is its whole scatter, and the fit's leaves out the boost's part.
            truth.pop("mass_richness--sigma", None)
        return truth

    @property
    def reproduces(self) -> str:
        """The paper whose analysis the pipeline repeats, if any."""
        return self.posterior.options.get("clustercal.reproduces", "").strip()

    @cached_property
    def assumed(self) -> Assumed:
        """The cosmology of a model with masses: as it is fixed, or at the posterior's mean."""
        return relations.assumed_cosmology(self.posterior, self.centre)

    @cached_property
    def one_minus_b(self) -> dict[str, Any] | None:
        """The catalogue's own mass over the mean true one at the pivot, if it has one.

        Its `unit` in Msun is the power of ten that brings the two nearest. An SZ relation has 1 - b
        as a parameter, and no unit. Blind data give none.
        """
        data, relation, amplitude = self.posterior.data, self.relation, self.relation_names[0]
        if data.blind or relation is None:
            return None
        if data.survey.noise and amplitude in self.moments:
            mean, sd = self.moments[amplitude]
            return {"mean": mean, "sd": sd, "definition": "M500c", "unit": None}
        if not (definition := relations.own_definition(data)):
            return None
        (ln_mass, error), own = relation.converted(definition).at_pivot, relation.pivot[0]
        unit = 1.0 if own > _IN_MSUN else 10.0 ** round((ln_mass - np.log(own)) / np.log(10))
        ratio = own * unit / np.exp(ln_mass)
        return {"mean": ratio, "sd": ratio * error, "definition": definition, "unit": unit}

    @cached_property
    def headline(self) -> dict[str, Any]:
        """One survey's mass and all that must be quoted with it, as summary.json has them."""
        relation, assumed, prefix = self.relation, self.assumed, f"{COSMOLOGY_SECTION}--"
        assert relation
        (richness, z), (ln_mass, error) = relation.pivot, relation.at_pivot
        cosmology = {"omega_m": assumed.omega_m, "sigma_8": assumed.sigma_8, "h0": assumed.h0}
        cosmology |= {"w": relation.cosmology.w, "wa": relation.cosmology.wa}
        varied = [x.removeprefix(prefix) for x in self.chain.names if x.startswith(prefix)]
        return {"richness": richness, "z": z, "ln_m200m": ln_mass, "sd": error} | {
            "scatter": float(relation.at(richness, z).scatter),
            "slopes": relations.cosmology_slopes(
                self.posterior, self.chain, self.draws, relation.pivot
            ),
            "cosmology": cosmology | {"varied": varied},
            "one_minus_b": self.one_minus_b,
        }


def fitted_pairs(posterior: Posterior) -> str | None:
    """Return the name of the statistic of pairs that is fitted, if any. There is at most one."""
    return next(filter(posterior.fitted_rows, posterior.likelihoods), None)


def chosen_option(posterior: Posterior, name: str, default: str) -> str:
    """Return an option in lower case, from whichever section sets it."""
    options = {key.partition(".")[2]: text.lower() for key, text in posterior.options.items()}
    return options.get(name, default)


def same_data(a: Result, b: Result) -> bool:
    """Say whether two chains read the same data vector."""
    return a.file.metadata["clustercal_data"] == b.file.metadata["clustercal_data"]


def load_results(
    paths: ChainPaths, options: Settings | None = None, labels: Sequence[str] | None = None
) -> list[Result]:
    """Read chains and set up their pipelines again, for the functions of `clustercal.plots`.

    Parameters
    ----------
    paths
        One file or several. Those of one posterior and one sampler are joined.
    options
        Settings to replace, such as ``{"clustercal.data_file": path}`` if the data have moved.
    labels
        A name for each chain. Without them, legends say what was fitted or, where that does not
        tell the chains apart, give the files' names.

    Returns
    -------
    A result for each chain, with its `chain`, `posterior`, best `fit` and `masses_at_pivot`: the
    mean and error of ln(M / Msun), in M200m, M200c and M500c. A fit that fails the verdict
    refuses to give those.

    Examples
    --------
    >>> [result] = clustercal.load_results("output/sdss_dr8_emcee.txt", labels=["SDSS"])
    >>> ln_mass, error = result.masses_at_pivot["M200m"]
    >>> 33 < ln_mass < 34.5
    True
    """
    chains = chain_files.read_chains(paths)
    if len(chains) > MAX_CHAINS:
        raise InputError(
            f"These files hold {len(chains)} different chains, and a report can overlay "
            f"{MAX_CHAINS}. Give fewer at a time."
        )
    files = [chain.file for chain in chains if chain.file]
    names = [labels] if isinstance(labels, str) else list(labels or ())
    if names and not len(set(filter(None, names))) == len(names) == len(chains):
        raise InputError(
            f"These files hold {len(chains)} chain(s), but the labels are {names}. Give a "
            "different label for each chain, in quotes if it has spaces."
        )
    names = names or [file.path.stem for file in files]
    if len(set(names)) < len(names):
        names = [str(file.path.with_suffix("")) for file in files]
    results = []
    for label, chain, file in zip(names, chains, files, strict=True):
        posterior = chain_posterior(file, options)
        if posterior.names != chain.names:
            raise InputError(
                f"{file.path} has the columns {', '.join(chain.names)}, but the values in its "
                f"header vary {', '.join(posterior.names)}. Restore the file that CosmoSIS wrote."
            )
        results.append(Result(label, chain, posterior))
    titles = {each.fitted_to for each in results} - {""}
    if labels or len(titles) < len(results):
        return results
    return [replace(each, title=each.fitted_to) for each in results]
