"""The report's tables, of each chain and of one against another; its settings and citations."""

import platform
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import chdtrc, logsumexp, ndtri

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.data import DataSet
from clustercal.data.dataset import shown_count
from clustercal.halos.profiles import CONCENTRATION_ERROR
from clustercal.inference.chains import NESTED_SAMPLERS
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.report import relation as relations
from clustercal.report import tables
from clustercal.report.page import Finding, Item, Listing
from clustercal.report.results import AT_EDGE, BOOST, BY_PRIOR, Result, chosen_option, same_data
from clustercal.report.tables import Table, interval, probability, signed, symbol, with_error
from clustercal.report.verdict import null_tests, unquotable_label
from clustercal.statistics.base import STATISTICS, statistic_class

_SAMPLERS = {
    "emcee": "emcee: Foreman-Mackey et al. (2013)",
    "zeus": "zeus: Karamanis, Beutler & Peacock (2021)",
    "nautilus": "nautilus: Lange (2023)",
    "dynesty": "dynesty: Speagle (2020)",
    "multinest": "MultiNest: Feroz, Hobson & Bridges (2009)",
    "polychord": "PolyChord: Handley, Hobson & Lasenby (2015)",
}
_CALIBRATIONS = {
    "photoz": "photo-z calibration",
    "galaxy_photoz": "the galaxies' photo-z calibration",
    "boost_prior": "prior on the boost",
}
# Of the halos' bias and of their mass function.
_FITS = {
    "tinker08": "Tinker et al. (2008)",
    "tinker10": "Tinker et al. (2010)",
    "sheth01": "Sheth, Mo & Tormen (2001)",
    "castro24": "Castro et al. (2024)",
}


def for_each(results: Sequence[Result], make: Callable[[Result], Table | None]) -> list[Table]:
    """Return a table of each result that has one. Those of several results are numbered."""
    made = {number: make(result) for number, result in enumerate(results, 1)}
    suffix = "_{}" if len(results) > 1 else ""
    return [replace(x, name=x.name + suffix.format(number)) for number, x in made.items() if x]


def parameter_table(result: Result) -> Table | None:
    """Return the priors and posteriors of a converged chain, or a sampler's single point."""
    if result.is_point:
        name, heading = "point", "Point"
        caption = f"The point of {result.label}, with Gaussian errors. It is not a posterior."
    elif result.chain.converged:
        name, heading = "parameters", "Posterior"
        caption = f"Priors and posteriors (mean ± standard deviation) of {result.label}"
        caption += f"{unquotable_label(result)}."
    else:
        return None
    moments, priors = result.moments | result.derived, result.priors
    columns = {
        "Parameter": [tables.with_unit(x) for x in moments],
        "Prior": [priors[x].text if x in priors else "derived" for x in moments],
        heading: [with_error(*each) for each in moments.values()],
    }
    if truth := {x: f"{value:.4g}" for x, value in result.truth.items() if x in priors}:
        columns["Truth"] = [truth.get(x, "") for x in moments]
    if any(result.roles.values()):
        words = {AT_EDGE: "at the prior's edge", BY_PRIOR: "set by the prior", "": ""}
        columns["Note"] = [words[result.roles.get(x, "")] for x in moments]
    columns[tables.CODE_NAME] = [x.replace("--", "." if x in priors else "/") for x in moments]
    return Table(name, caption, list(columns), list(map(list, zip(*columns.values(), strict=True))))


def _beside_the_paper(result: Result) -> Iterator[tuple[str, Any, Any]]:
    """Yield each quantity that a reproduced paper gives, with our mean and error and with its."""
    ours, relation = result.moments | result.derived, result.relation
    for name, theirs in relations.published_results(result.reproduces).items():
        if (key := f"{COSMOLOGY_SECTION}--{name}") in ours:
            yield symbol(key), ours[key], theirs
    for paper in relations.all_relations(result.assumed) if relation else ():
        if relation and paper.source == result.reproduces:
            amplitude, *slopes = zip(paper.mean, paper.error, strict=True)
            mass = relation.at(*paper.pivot)
            name = "ln M200m at richness {:g}, z = {:g}".format(*paper.pivot)
            yield name, (float(mass.ln_mass), float(mass.error)), amplitude
            for key, theirs in zip(relations.POWER_LAW[1:], slopes, strict=True):
                if key in ours:
                    yield symbol(key), ours[key], theirs


def reproduction_table(result: Result) -> Table | None:
    """Return the parameters of a reproduction of a published analysis, beside the paper's."""
    data = result.posterior.data
    if not (result.reproduces and result.chain.converged) or data.blind:
        return None
    rows = [[name, with_error(*x), with_error(*y)] for name, x, y in _beside_the_paper(result)]
    caption = (
        f"{result.label} beside the paper that it reproduces, with any mass moved to this "
        f"cosmology. The data of this fit: {data.origin or 'not stated'}."
    )
    return Table("reproduction", caption, ["Quantity", "This fit", result.reproduces], rows)


def mass_table(results: Sequence[Result]) -> Table:
    """Return the mean mass at each pivot, in each definition."""
    rows = []
    for each in results:
        if relation := each.relation:
            pivot = "{} {:g}, z = {:g}".format(relation.proxy.name, *relation.pivot)
            cosmology = "{:.3f}, {:.3f}, {:.3f}".format(*each.assumed[:3])
            masses = [with_error(*mass) for mass in relation.in_each_definition.values()]
            rows.append([each.label + unquotable_label(each), pivot, cosmology, *masses])
    header = ["Chain", "Pivot", "Ωₘ, σ₈, h", *(f"ln {name}" for name in relations.DEFINITIONS)]
    caption = (
        "Mean masses in M☉. M200c and M500c are for NFW halos with the concentrations of Duffy et "
        f"al. (2008), whose error of {CONCENTRATION_ERROR:.0%} is included."
    )
    if any(each.relation and each.relation.is_sz for each in results):
        caption += " A fit of an SZ relation gives its own M500c instead."
    return Table("masses", caption, header, rows)


def bias_table(result: Result) -> Table | None:
    """Return the bias of each sample, as in Table 2 of Baxter et al. (2016)."""
    if (biases := result.biases) is None:
        return None
    data = result.posterior.data
    rows = [
        [
            interval(each.z_range, "z"),
            tables.richness_bin(each, data),
            with_error(b.mean(), b.std()),
        ]
        for each, b in zip(data.samples, biases.T, strict=True)
    ]
    free = all(f"cluster_bias--b_{each.name}" in result.chain.names for each in data.samples)
    how = "each fitted freely" if free else "as its model implies them"
    caption = f"The biases of the samples in {result.label}, {how}."
    return Table("bias", caption, ["Redshift", "Bin", "Bias"], rows)


def chi2_table(results: Sequence[Result]) -> Table:
    """Return each likelihood's part of chi-squared, and its posterior predictive check."""
    rows = []
    for result in (each for each in results if each.chain.converged):
        posterior, point = result.posterior, result.fit.point
        for name in posterior.likelihoods_with("chi2"):
            [chi2] = posterior.outputs(point, ("data_vector", f"{name}_chi2"))
            known = name in posterior.likelihoods_with("theory")
            size = str(len(posterior.predict(point, name))) if known else ""
            check = probability(result.predictive_p[name]) if known else ""
            survey, own = re.findall(r"^(?:survey(\d)_)?(.*)", name)[0]
            title = statistic_class(own).title if own in STATISTICS else _CALIBRATIONS.get(own, own)
            title += f", survey {survey}" * bool(survey)
            rows.append([result.label, title, size, f"{chi2:.1f}", check])
    header = ["Chain", "Likelihood", "Data points", "χ²", "Posterior predictive"]
    caption = "χ² at each best fit, and the chance that data drawn from the posterior fit worse."
    return Table("chi2", caption, header, rows)


def null_table(result: Result, number: int) -> Table:
    """Return a chain's null tests with their probabilities."""
    tests = null_tests(result)
    rows = [[x.name, f"{x.chi2:.1f}", str(x.dof), probability(x.p_value)] for x in tests]
    header = ["Test", "χ²", "Degrees of freedom", "Probability to exceed"]
    caption = f"Null tests of {result.label}. Those with Poisson errors do not enter the verdict."
    return Table(tables.numbered("null_tests", number), caption, header, rows)


def survey_items(data: DataSet) -> list[Item]:
    """Say where the data come from, and list the samples."""
    survey = data.survey
    area = f" Effective area: {survey.area / SQUARE_DEGREE:,.0f} deg²." if survey.area else ""
    rows = []
    for each in data.samples:
        bins = [each.name, interval(each.z_range, "z"), tables.richness_bin(each, data)]
        means = [f"{each.mean_richness:.3g}", f"{each.mean_z:.3f}", f"{each.mean_sigma_z:.4f}"]
        rows.append([*bins, shown_count(data, each), *means])
    header = ["Sample", "Redshift", "Bin", "Clusters", f"Mean {data.proxy.name}", "Mean z", "σ(z)"]
    items: list[Item] = [Finding(f"{data.origin.rstrip('.')}.{area}")] if data.origin else []
    items.append(Table("samples", "The samples.", header, rows))
    if survey.dropped:
        lost = "; ".join(f"{each.count:,} {each.reason}" for each in survey.dropped)
        items.append(Finding(f"Left out: {lost}."))
    return items


def settings_items(results: Sequence[Result]) -> list[Item]:
    """Return the versions, and the ini files behind each chain and its data vector."""
    packages = ("clustercal", "cosmosis", "camb", "numpy", "scipy", "getdist", "matplotlib")
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    items: list[Item] = [Finding(f"This page: {versions}, Python {platform.python_version()}.")]
    for result in results:
        metadata, held = result.file.metadata, result.posterior.fixed
        fixed = ", ".join(f"{name.partition('--')[2]} = {x:g}" for name, x in held.items())
        text = (
            f"{result.label}: {result.file.path.name}, sampled by {result.chain.sampler} with "
            f"clustercal {metadata.get('clustercal_version', '')} on "
            f"{metadata.get('timestamp', 'an unknown date').partition('T')[0]}, from the data "
            f"vector {metadata.get('clustercal_data')}. Fixed: {fixed or 'nothing'}."
        )
        items.append(Finding(text))
        texts = {f"{part} file": result.file.ini(part) for part in ("params", "values", "priors")}
        for view in result.posterior.surveys:
            texts[f"measurement config of {Path(view.data_file).name}"] = view.data.config
        items += [Listing(f"{result.label}: {k}", ini) for k, ini in texts.items() if ini.strip()]
    return items


def citations(results: Sequence[Result]) -> list[Item]:
    """Return the works behind the methods and the data that these chains used."""
    works = [
        "The method: Baxter, Rozo, Jain, Rykoff & Wechsler (2016)",
        "CosmoSIS: Zuntz et al. (2015)",
        "CAMB: Lewis, Challinor & Lasenby (2000)",
    ]
    for result in (survey for each in results for survey in each.surveys):
        posterior = result.posterior
        for fit in posterior.setup.likelihoods.values():
            works += fit.statistic.citations(posterior)
        forward = posterior.model.relation == "richness_mass"
        if forward or relations.has_power_law(posterior):
            bias = chosen_option(posterior, "halo_bias", "tinker10")
            works.append(f"Halo bias: {_FITS.get(bias, 'your own')}")
        if forward:
            abundance = chosen_option(posterior, "mass_function", "tinker08")
            works.append(f"The mass function: {_FITS.get(abundance, 'your own')}")
        if result.chain.sampler in _SAMPLERS:
            works.append(_SAMPLERS[result.chain.sampler])
        if relations.is_catalogue(posterior.data, "redmapper sdss|dr8"):
            works.append("SDSS redMaPPer: Rykoff et al. (2014); Rozo et al. (2015)")
        if result.relation:
            published = relations.published_relations(posterior.data, result.assumed)
            works += [f"The calibration by {each.method}: {each.source}" for each in published]
    works.append("GetDist, for the contours: Lewis (2019)")
    return [Finding(f"{work}.") for work in dict.fromkeys(works)]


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
        if not np.array_equal(a.posterior.measured(name), b.posterior.measured(name)):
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


def _from_data_alone(result: Result) -> list[str]:
    """Return the parameters that a chain's data constrain, and that other data could too."""
    posterior = result.posterior
    left_out = result.set_by_prior + [BOOST] * ("boost_prior" in posterior.likelihoods)
    flat = [name for name, prior in posterior.priors.items() if not prior.gaussian]
    return [x for x in flat if x not in left_out and not x.startswith(("cluster_bias", "photoz"))]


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
        names = [name for name in _from_data_alone(a) if name in _from_data_alone(b)]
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
    for each in evidence_ratios(results):
        name = "ln of the ratio, {} over {}".format(*each["chains"])
        rows.append([name, f"{signed(each['log_ratio'])} ± {each['sd']:.2f}"])
    caption = (
        "Evidences. Each lacks its likelihoods' constant factors, so a ratio is given only for "
        "chains that fit the same rows with the same covariance. It depends on the priors' widths."
    )
    items: list[Item] = [Table("evidence", caption, ["", "Value"], rows)]
    if len(rows) < len(results) > 1:
        items.append(Finding("For a chain's evidence, sample it with -p runtime.sampler=nautilus."))
    rows = []
    for each in tensions(results):
        size = f"{each['sigma']:.1f}σ ({probability(each['p_value'])})"
        names = ", ".join(map(symbol, each["parameters"]))
        rows.append([" and ".join(each["chains"]), names, size])
    caption = (
        "Tensions between the posteriors, taken as Gaussian and independent. Clusters or "
        "systematics that two chains share make the true tension larger."
    )
    return [*items, Table("tension", caption, ["Chains", "In", "Tension"], rows)]
