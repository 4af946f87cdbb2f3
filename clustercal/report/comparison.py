"""One chain against another: the evidence, and the tension between their posteriors."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import chdtrc, logsumexp, ndtri

from clustercal.arrays import FloatArray
from clustercal.inference.chains import NESTED_SAMPLERS
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.report.page import Finding, Item
from clustercal.report.results import BOOST, BY_PRIOR, Result
from clustercal.report.tables import Table, probability, signed, symbol, with_error


def log_evidence(result: Result) -> tuple[float, float]:
    """Return ln Z and its error; NaN unless the sampler integrated over the whole prior.

    Our likelihoods leave out their constant factors, so only ratios on the same data mean anything.
    """
    chain, metadata = result.chain, result.file.metadata
    if chain.converged and chain.sampler in NESTED_SAMPLERS and "log_z" in metadata:
        error = metadata.get("log_z_error", chain.ess[0] ** -0.5)
        return float(metadata["log_z"]), float(error)
    if chain.converged and chain.sampler == "apriori":
        with np.errstate(invalid="ignore"):
            ln_like = result.file.column("post") - result.file.column("prior")
        ln_like = np.nan_to_num(ln_like, nan=-np.inf, neginf=-np.inf)
        mean = logsumexp(ln_like) - np.log(len(ln_like))
        return float(mean), float(np.exp(ln_like - mean).std() / np.sqrt(len(ln_like)))
    return np.nan, np.nan


def same_data(a: Result, b: Result) -> bool:
    """Say whether two chains read the same data vector."""
    return a.file.metadata["clustercal_data"] == b.file.metadata["clustercal_data"]


def _files(result: Result) -> set[str]:
    return set(result.file.metadata["clustercal_data"].split("+"))


def _same_likelihoods(a: Result, b: Result) -> bool:
    """Say whether two chains fit the same rows in the same way, so that constants cancel."""
    if not same_data(a, b) or sorted(a.posterior.likelihoods) != sorted(b.posterior.likelihoods):
        return False

    def corrections(result: Result) -> list[str]:
        options = result.posterior.options
        return [v for k, v in options.items() if k.endswith(".correction") and v != "hartlap"]

    for name in a.posterior.likelihoods_with("data"):
        if not b.posterior.writes("data_vector", f"{name}_data"):
            return False
        if not np.array_equal(
            *(r.posterior.at_start("data_vector", f"{name}_data") for r in (a, b))
        ):
            return False
        rows, other = a.posterior.fitted_rows(name), b.posterior.fitted_rows(name)
        if rows and other and not np.array_equal(rows.covariance, other.covariance):
            return False
    return corrections(a) == corrections(b)


def evidence_ratios(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Return ln of the Bayes factor of each two chains that have evidences and the same data."""
    found = []
    for a, b in combinations(results, 2):
        (first, first_error), (second, second_error) = log_evidence(a), log_evidence(b)
        if np.isfinite(first - second) and _same_likelihoods(a, b):
            ratio = {"log_ratio": first - second, "sd": np.hypot(first_error, second_error)}
            found.append({"chains": [a.label, b.label]} | ratio)
    return found


def _moments(result: Result, names: list[str]) -> tuple[FloatArray, FloatArray]:
    chain = result.chain
    values = chain.samples[:, [chain.names.index(name) for name in names]]
    return chain.weights @ values, np.atleast_2d(np.cov(values.T, aweights=chain.weights))


def _fixed_apart(a: Result, b: Result) -> bool:
    """Say whether two chains hold a cosmological parameter at different values."""
    fixed, other = a.posterior.fixed, b.posterior.fixed
    return any(x != other.get(k, x) for k, x in fixed.items() if k.startswith(COSMOLOGY_SECTION))


def tensions(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Return the tension of each two chains of different data, in what both of them constrain.

    Notes
    -----
    The Gaussian difference of the means, for independent data (Raveri & Hu 2019). A parameter
    with a Gaussian prior is left out, since both chains would be drawn to it; and free biases
    and the photo-z scale, since they belong to one data vector.
    """
    found = []
    for a, b in combinations((each for each in results if each.chain.converged), 2):
        names = [
            name
            for name in a.chain.names
            if name in b.chain.names and not name.startswith(("cluster_bias", "photoz"))
            if not (
                name == BOOST and "boost_prior" in a.posterior.likelihoods + b.posterior.likelihoods
            )
            if not any(
                r.roles[name] == BY_PRIOR or r.posterior.priors[name].gaussian for r in (a, b)
            )
        ]
        if a.posterior.data.proxy != b.posterior.data.proxy or _fixed_apart(a, b):
            # An amplitude means something else at another pivot, or in another cosmology.
            names = [name for name in names if name.startswith(COSMOLOGY_SECTION)]
        if not names or (_files(a) & _files(b) and a.fitted_statistics & b.fitted_statistics):
            continue
        (first, covariance), (second, other) = _moments(a, names), _moments(b, names)
        chi2 = (first - second) @ np.linalg.solve(covariance + other, first - second)
        p = chdtrc(len(names), chi2)
        test = {"chi2": chi2, "p_value": p, "sigma": min(abs(ndtri(p / 2)), np.sqrt(chi2))}
        found.append({"chains": [a.label, b.label], "parameters": names} | test)
    return found


def comparison_items(results: Sequence[Result]) -> list[Item]:
    """Return the tables of evidences, their ratios and tensions."""
    evidences = {each.label: log_evidence(each) for each in results}
    rows = [[f"ln Z of {k}", with_error(*z)] for k, z in evidences.items() if np.isfinite(z[0])]
    rows += [
        [
            "ln of the ratio, {} over {}".format(*each["chains"]),
            f"{signed(each['log_ratio'])} ± {each['sd']:.2f}",
        ]
        for each in evidence_ratios(results)
    ]
    caption = (
        "Evidences. Each lacks its likelihoods' constant factors, so a ratio is given only for "
        "chains that fit the same rows with the same covariance. It depends on the priors' widths."
    )
    items: list[Item] = [Table("evidence", caption, ["", "Value"], rows)] * bool(rows)
    if len(rows) < len(results) > 1:
        items.append(Finding("For a chain's evidence, sample it with -p runtime.sampler=nautilus."))
    rows = [
        [
            " and ".join(each["chains"]),
            ", ".join(map(symbol, each["parameters"])),
            f"{each['sigma']:.1f}σ ({probability(each['p_value'])})",
        ]
        for each in tensions(results)
    ]
    caption = (
        "Tensions between the posteriors, taken as Gaussian and independent. Clusters or "
        "systematics that two chains share make the true tension larger."
    )
    return items + [Table("tension", caption, ["Chains", "In", "Tension"], rows)] * bool(rows)
