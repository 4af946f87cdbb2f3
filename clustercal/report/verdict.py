"""Whether a fit can be quoted: the one judgement that reports, masses and studies share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, product
from typing import Any

import numpy as np
from scipy.special import chdtrc, erfcx

from clustercal.arrays import BoolArray, FloatArray
from clustercal.data import Abundance
from clustercal.data.dataset import BLIND_NOTICE, NOISELESS
from clustercal.data.samples import pivot_coordinates
from clustercal.errors import InputError
from clustercal.inference.chains import SAME_POSTERIOR, SURROGATE_KEY
from clustercal.inference.posterior import Prior
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.report.page import Finding, Kind
from clustercal.report.relation import published_relations
from clustercal.report.results import AT_EDGE, BOOST, MAX_CHAINS, Result
from clustercal.report.tables import probability, signed, symbol, to_precision, with_error
from clustercal.statistics.base import all_statistics

# Each pair is where a caution starts, and where a failure does. Of a probability to exceed:
DOUBTFUL_P, FAILING_P = 0.01, 0.001
# Of the surrogate's error in chi2:
SURROGATE_DOUBT, SURROGATE_FAILURE = 0.1, 1.0
# Of the data's pull on a prior, in sigma. A sound fit passes 2.5 in one of 80 parameters.
DOUBTFUL_PULL, FAILING_PULL = 2.5, 3.0
# Two measurements of one mass that are this many sigma apart get a caution.
_TENSION = 2.0
# Of the error of ln M. The priors shift ln M by about its square, or up to three times that.
_DOUBTFUL_ERROR, _WEAK = 0.3, 0.4
# A prior's edge decides the mass if, without it, the mass's error would grow by this factor.
_DECIDED_BY_EDGE = 1.5
# A prior's share of a parameter's precision: one that is felt, and one that outweighs the data.
_FELT, _OUTWEIGHS = 0.2, 0.5
# In ln(richness) and ln(1 + z). Over these, slopes that are off by 0.5 and 3 move a mass by 25%.
_WITHOUT_SLOPE = np.array([0.25 / 0.5, 0.25 / 3])
# Finders' boosts differ by 0.15. A prior a third as wide, or narrower, as good as fixes it.
_NARROWEST_BOOST = 0.05
_DES_FACTOR = "selection_bias--b0"  # DES's factor on the bias, which may stand in for the boost
_FEWEST_EXPECTED = 5  # clusters in a bin, for its Poisson chi2 to hold
_SCATTERS = (
    "mass_richness--sigma",
    "richness_mass--scatter",
    "occupation--scatter",
    "richness_model--scatter",
)


@dataclass(frozen=True)
class NullTest:
    """A chi-squared that is near `dof` if all is well. One that is not `decisive` only informs.

    One `of_mask` shows a fault that a fit's mask term would allow for.
    """

    name: str
    chi2: float
    dof: int
    decisive: bool = True
    cure: str = ""
    of_mask: bool = True

    @property
    def p_value(self) -> float:
        """The probability to exceed it."""
        return float(chdtrc(self.dof, self.chi2))


def abundance_test(a: Abundance, b: Abundance) -> NullTest:
    """Compare two regions' counts with their areas, in the bins where each expects a few.

    Given the sum of two Poisson counts, either is binomial.
    """
    share, total = a.relative_area / (a.relative_area + b.relative_area), a.counts + b.counts
    used = total * min(share, 1 - share) >= _FEWEST_EXPECTED
    chi2 = np.sum((a.counts - share * total)[used] ** 2 / (total[used] * share * (1 - share)))
    name = f"Counts in {a.region} against {b.region}, slice {a.slice_index + 1} (Poisson errors)"
    return NullTest(name, float(chi2), int(used.sum()), decisive=False)


@lru_cache(maxsize=MAX_CHAINS)
def null_tests(result: Result) -> list[NullTest]:
    """Return every test of what the data say that the fit did not use."""
    survey = result.posterior.data.survey
    kinds = dict.fromkeys([*all_statistics(), *result.statistics])
    tests = [test for kind in kinds for test in kind.null_tests(result)]
    for trend in survey.trends:
        name = f"Cluster density against {trend.name}" + ", after weighting" * trend.weighted
        cure = f"Mask the worst of that condition{'' if trend.weighted else ', or weight by it'}."
        tests.append(NullTest(name, trend.chi2_after, trend.dof, cure=cure))
    pairs = combinations(survey.abundances, 2)
    tests += [abundance_test(a, b) for a, b in pairs if a.slice_index == b.slice_index]
    return [test for test in tests if test.dof > 0]


def _by_probability(p: float) -> Kind:
    return "failure" if p < FAILING_P else "caution" if p < DOUBTFUL_P else "fine"


def _chi2_text(chi2: float, dof: int) -> str:
    return f"χ² = {chi2:.1f} for {dof} degrees of freedom ({probability(chdtrc(dof, chi2))})"


def _unquoted(result: Result) -> list[Finding]:
    if result.relation is None or result.reproduces:
        return []
    mass = with_error(*result.relation.at_pivot)
    return [Finding(f"Not to be quoted: ln M = {mass} {_where(result)}.")]


def _against_published(result: Result) -> list[Finding]:
    if result.relation is None or result.posterior.data.blind:
        return []
    ln_mass, error = result.relation.at_pivot
    found = []
    for each in published_relations(result.posterior.data, result.assumed):
        theirs = each.at(*result.relation.pivot)
        difference = ln_mass - float(theirs.ln_mass)
        text = (
            f"{np.exp(difference):.2f} times the {each.method} mass of {each.source}, "
            f"ln M = {with_error(float(theirs.ln_mass), float(theirs.error))} "
            + ("at its own cosmology" if each.rescaled is None else "at this cosmology")
        )
        if any(each.method in name for name in result.fitted_statistics):
            found.append(Finding(f"The mass is {text}. This fit uses {each.method} too."))
        else:
            tension = abs(difference) / np.hypot(error, float(theirs.error))
            kind: Kind = "caution" if tension > _TENSION else "fine"
            found.append(Finding(f"The mass is {text}: {tension:.1f}σ apart.", kind))
    return found


def _unmeasured_slopes(result: Result) -> BoolArray:
    """Say whether the slope with richness, and that with redshift, rest on their priors."""
    return np.array([result.prior_share(name) > _OUTWEIGHS for name in result.relation_names[1:]])


def rests_on_prior(result: Result, richness: FloatArray, z: FloatArray) -> BoolArray:
    """Return which clusters lie so far from the sample's centre that a prior sets their mass."""
    assert result.relation
    far = abs(pivot_coordinates(richness, z) - result.relation.centre) > _WITHOUT_SLOPE
    return np.any(far & _unmeasured_slopes(result), axis=-1)


def _information(result: Result) -> list[Finding]:
    """Say whether it is the data that give the mass."""
    if (relation := result.relation) is None:
        return []
    amplitude, *slopes = result.relation_names
    found = []
    if (share := result.prior_share(amplitude)) > _FELT:
        why = f"{symbol(amplitude)} is fixed"
        if amplitude in result.priors:
            why = (
                f"{symbol(amplitude)} has {min(share, 1):.0%} of its precision from its prior of "
                f"{result.priors[amplitude].text}"
            )
        if share > _OUTWEIGHS:
            text = f"This mass is not a measurement: {why}. Give it a wide, flat prior."
            return [Finding(text, "failure")]
        found.append(Finding(f"This mass is not from these data alone: {why}.", "caution"))
    if relation.at_pivot[1] > _WEAK:
        text = (
            "The data are too weak to quote this as a mass: with errors this large, the flat "
            "priors lead ln M low by up to its error. See docs/results.md."
        )
        found.append(Finding(text, "failure"))
    elif relation.at_pivot[1] > _DOUBTFUL_ERROR:
        text = "The data are weak: with errors this large, the mean of ln M comes out low by up to"
        found.append(Finding(f"{text} half its error. See docs/results.md.", "caution"))
    names = " or ".join(map(symbol, np.array(slopes)[_unmeasured_slopes(result)]))
    if rests_on_prior(result, *map(np.array, relation.pivot)):
        text = (
            f"This mass is not a measurement: the pivot is far from the clusters, and the data do "
            f"not constrain {names}. Measure again without [bins] pivot and pivot_z."
        )
        found.append(Finding(text, "failure"))
    elif rests_on_prior(result, *np.meshgrid(relation.richness_range, relation.z_range)).any():
        text = (
            f"The data do not constrain {names}, so masses away from the pivot rest on the prior. "
            "`clustercal masses` flags those."
        )
        found.append(Finding(text, "caution"))
    return found


def _against_other_surveys(result: Result) -> list[Finding]:
    """Say whether one survey agrees with the relation that it shares with others."""
    if (test := result.against_shared) is None:
        return []
    # The better of two tests, so its chance is doubled.
    sigma, p = abs(test.ln_mass) / test.sd, min(1.0, 2 * min(test.p_value, test.p_with_slopes))
    way = "higher" if test.ln_mass > 0 else "lower"
    text = (
        f"Its data want ln M {way} than do the others on its relation, "
        f"by {with_error(abs(test.ln_mass), test.sd)} ({sigma:.1f}σ); with the slopes free too, "
        f"{probability(test.p_with_slopes)}."
    )
    kind = _by_probability(p)
    if kind == "fine" and sigma <= _TENSION:
        return [Finding(text, kind)]
    text += (
        " One relation may not suit them. To fit them apart, remove any tie of it, and give the "
        f"later survey a section such as [{result.relation_names[0].partition('--')[0]}_2]."
    )
    return [Finding(text, "failure" if kind == "failure" else "caution")]


def _selection(result: Result) -> list[Finding]:
    """Give the boost from selection and say where it comes from, or else fail the fit."""
    posterior, fitted = result.posterior, {each.measures for each in result.statistics}
    boosted = [each for each in result.statistics if each.measures in ("clustering", "lensing")]
    if not (result.relation and boosted and posterior.data.proxy.is_optical):
        return []
    varied = [name for name in (BOOST, _DES_FACTOR) if name in result.priors]
    free = [name for name in varied if result.priors[name].quantiles.std() > _NARROWEST_BOOST]
    if not free:
        text = (
            "This fit allows no boost from selection, or holds it fixed. Optically selected "
            "clusters have one, and their masses then come out up to twice too high. The pipelines "
            "of a new `clustercal init DIR --data FILE` fit it."
        )
        is_excused = result.reproduces or not (BOOST in result.priors or result.holds_fixed(BOOST))
        return [] if is_excused else [Finding(text, "failure")]
    text, boost = f"The {symbol(free[0])} from selection", with_error(*result.moments[free[0]])
    if any(each.measures_boost for each in result.statistics):
        return [Finding(f"{text}, measured along the line of sight, is {boost}.", "fine")]
    if fitted >= {"clustering", "lensing"}:
        return [Finding(f"{text}, measured with lensing, is {boost}.", "fine")]
    alone = boosted[0]
    if alone.fails_for_optical and not posterior.data.truth:
        return [Finding(alone.fails_for_optical, "failure")]
    text = (
        f"A fit of {alone.title} alone cannot tell selection from mass, so it only marginalises "
        f"over a prior on the {symbol(free[0])}, and leaves it at {boost}. A fit of ξ(R, π) "
        "measures it."
    )
    return [Finding(text, "caution")]


def _of_statistics(result: Result) -> list[Finding]:
    return [found for each in result.statistics for found in each.findings(result)]


def _reproduction(result: Result) -> list[Finding]:
    text = (
        f"This is a reproduction of {result.reproduces}, with its assumptions, and so gives no "
        "mass to quote. pipelines/mass_richness.ini does."
    )
    return [Finding(text, "failure")] * bool(result.reproduces)


def beyond_edge(distance: float) -> float:
    """Return how far past a cut a unit Gaussian peaks, given the mean distance of what is left.

    Notes
    -----
    For a peak at t beyond the cut, that mean distance is phi(t) / (1 - Phi(t)) - t.
    """
    peak = np.sinh(np.linspace(6, -4, 500))
    return float(np.interp(distance, np.sqrt(2 / np.pi) / erfcx(peak / 2**0.5) - peak, peak))


def _peaks_at_edge(prior: Prior) -> bool:
    """Say whether a prior is half a Gaussian, as for a share that is probably zero.

    A posterior at that edge is what the prior expects, and `prior_pulls` judges the rest.
    """
    return bool(prior.gaussian and abs(prior.gaussian[0] - prior.low) < 1e-3 * prior.gaussian[1])


def _edge(result: Result, name: str) -> Finding:
    """Estimate what a parameter, and the masses with it, would do if its edge were not there.

    Notes
    -----
    The parameter would be a Gaussian of its Fisher width, centred so that the cut leaves the mean
    that the chain has. A cut on it does not change how the masses regress on it.
    """
    index, (mean, sd) = result.chain.names.index(name), result.moments[name]
    prior, width = result.priors[name], result.fisher_sd[index]
    edge = min(prior.low, prior.high, key=lambda each: abs(each - mean))
    pull = beyond_edge(abs(mean - edge) / width)
    text = f"{symbol(name)} is against its prior's edge at {to_precision(edge, sd)}"
    cure = "Widen that range or, if it is a physical limit, add what the model lacks."
    if result.relation:
        ln_mass = np.hstack([each.corner_masses for each in result.surveys])
        with np.errstate(invalid="ignore", divide="ignore"):  # A fixed mass has no correlation.
            correlation = np.corrcoef(result.draws[: len(ln_mass), index], ln_mass.T)[0, 1:]
        spread = np.hypot(pull * width + abs(mean - edge), width) / sd
        growth = np.sqrt(1 + np.nanmax(correlation**2, initial=0) * (spread**2 - 1))
        if growth > _DECIDED_BY_EDGE:
            text += f", without which masses could be off by {growth:.1f} times their error"
            return Finding(f"This mass is not a measurement: {text}. {cure}", "failure")
    if pull > FAILING_PULL:
        return Finding(f"{text}, and the data want it well beyond. {cure}", "failure")
    return Finding(f"{text}, which cuts the posterior.", "caution")


def prior_pulls(result: Result) -> dict[str, float]:
    """Return the tension between the data and each Gaussian prior, in sigma.

    Notes
    -----
    The posterior's mean scatters about the prior's by the difference of their variances (Raveri &
    Hu 2019). That is held above a quarter of the prior's, so that noise cannot make it vanish.
    """
    pulls = {}
    for name, (mean, sd) in result.moments.items():
        if (prior := result.priors[name]).gaussian:
            variance = prior.quantiles.var()
            scatter = np.sqrt(max(variance - sd**2, variance / 4))
            pulls[name] = float((mean - prior.quantiles.mean()) / scatter)
    return pulls


def _priors(result: Result) -> list[Finding]:
    found = []
    for name, pull in prior_pulls(result).items():
        text = (
            f"The data pull {symbol(name)} {abs(pull):.1f}σ {'above' if pull > 0 else 'below'} its "
            f"prior of {result.priors[name].text}. The prior or the model is wrong."
        )
        if abs(pull) > DOUBTFUL_PULL:
            found.append(Finding(text, "failure" if abs(pull) > FAILING_PULL else "caution"))
    for name, role in result.roles.items():
        if role == AT_EDGE and not _peaks_at_edge(result.posterior.priors[name]):
            found.append(_edge(result, name))
    found = found or [Finding("No parameter strains against its prior.", "fine")]
    if loose := [symbol(name) for name in result.set_by_prior]:
        found.append(Finding(f"Set by their priors, not by the data: {', '.join(loose)}.", "fine"))
    return found


def _goodness(result: Result, acceptable: bool) -> Finding:
    """Judge chi-squared. A fit is called `acceptable` only if it has no other failure."""
    fit, p = result.fit, result.p_value
    if not np.isfinite(p):
        return Finding("No goodness of fit: the likelihoods leave no χ² with degrees of freedom.")
    text, counted = _chi2_text(fit.chi2, fit.dof), result.posterior.likelihoods_with("chi2")
    if others := [name for name in result.posterior.likelihoods if name not in counted]:
        text += f", without the likelihood {' or '.join(others)}"
    if p >= DOUBTFUL_P and result.posterior.data.origin.startswith(NOISELESS):
        return Finding(f"These data have no noise, so χ² = {fit.chi2:.2f} is the model's misfit.")
    if p < DOUBTFUL_P:
        text = f"Poor fit: {text}. Check the model and the covariance."
        return Finding(text, _by_probability(p))
    if p > 1 - DOUBTFUL_P:
        return Finding(f"Too good a fit: {text}. The errors may be too large.", "caution")
    return Finding(f"Acceptable fit: {text}.", "fine") if acceptable else Finding(f"{text}.")


def _each_likelihood(result: Result) -> list[Finding]:
    """Find a small likelihood that fits badly, which the total chi-squared would hide."""
    if len(result.posterior.likelihoods) == 1:
        return []
    return [
        Finding(
            f"Poor fit of the likelihood {name}: posterior predictive {probability(p)}. It "
            "disagrees with the others, or its model is wrong.",
            _by_probability(p),
        )
        for name, p in result.predictive_p.items()
        if p < DOUBTFUL_P
    ]


def _data(result: Result) -> list[Finding]:
    """Return the null tests that fail, allowing for their number, and the data's own cautions."""
    decisive = [test for test in null_tests(result) if test.decisive]
    # Most tests look for faults in the mask, which a fit with a mask term has allowed for.
    absorbed = any(each.has_mask_term for each in result.posterior.setup.likelihoods.values())
    found = []
    for test in sorted(decisive, key=lambda test: test.p_value):
        text = f"A null test fails. {test.name}: {_chi2_text(test.chi2, test.dof)}. {test.cure}"
        kind = _by_probability(test.p_value * len(decisive))
        if kind != "fine" and absorbed and test.of_mask:
            found.append(Finding(f"{text} The fit's mask term allows for this.", "caution"))
        elif kind != "fine":
            found.append(Finding(text, kind))
    found += [Finding(BLIND_NOTICE, "caution")] * result.posterior.data.blind
    return found + _measurement_cautions(result)


def _measurement_cautions(result: Result) -> list[Finding]:
    """Repeat what the measurement warned of, but for what concerns only data that are unfitted."""
    fitted = {each.measures for each in result.statistics}
    unfitted = [each for each in all_statistics() if each.measures not in fitted]
    # A likelihood of the user's own may fit any of the data.
    foreign = result.fitted_statistics - {each.measures for each in all_statistics()}
    marks = [] if foreign else [words for each in unfitted for words in each.own_cautions]
    notes = result.posterior.data.survey.notes
    return [Finding(note, "caution") for note in notes if not any(x in note for x in marks)]


def _same_sky(result: Result) -> list[Finding]:
    """Find another module's fit of shears or galaxies, by the spectra that it has projected."""
    sections = ("shear_cl", "galaxy_shear_cl", "galaxy_cl", "cmbkappa_cl", "galaxy_cmbkappa_cl")
    text = (
        "Another module fits lensing or galaxy clustering, and is multiplied in as if independent "
        "of the clusters. If it is of the same sky, they share its structure and any shears, and "
        "the errors here may be too small."
    )
    return [Finding(text, "caution")] * any(result.posterior.writes(x, "ell") for x in sections)


def _truth(result: Result) -> list[Finding]:
    truth = {name: x for name, x in result.truth.items() if name not in result.set_by_prior}
    pulls = {k: (mean - truth[k]) / sd for k, (mean, sd) in result.moments.items() if k in truth}
    if not pulls:
        return []
    listed = ", ".join(f"{symbol(name)} {signed(pull, 1)}σ" for name, pull in pulls.items())
    text = f"This is a mock. Mean less truth: {listed}."
    return [Finding(text, "caution" if max(map(abs, pulls.values())) > 3 else "fine")]


def _sampling(result: Result) -> list[Finding]:
    chain, found = result.chain, []
    if abs(result.mismatch) > SAME_POSTERIOR:
        text = (
            f"The pipeline now gives a log posterior {result.mismatch:.1f} below the chain's own. "
            "An option, a module, one of its files or clustercal's own model has changed since the "
            "run, so χ² and the model curves here are not those of the chain."
        )
        found.append(Finding(text, "failure"))
    if chain.file and (off := float(chain.file.metadata.get(SURROGATE_KEY, 0))) > SURROGATE_DOUBT:
        text = (
            f"At points of this chain the surrogate's χ² is up to {off:.2g} from CAMB's. Narrow "
            "the cosmological ranges to those that the chain explores, and run it again."
        )
        found.append(Finding(text, "failure" if off > SURROGATE_FAILURE else "caution"))
    if result.is_point:
        text = f"NOT CONVERGED to a posterior: {chain.problem}."
        return [*found, Finding(text, "failure"), Finding(f"There χ² = {result.fit.chi2:.1f}.")]
    if not chain.converged:
        text = f"NOT CONVERGED: {chain.problem}. It gives no result yet."
        text += " Resume it with -p runtime.resume=T and a higher cap." * bool(chain.file)
        return [*found, Finding(text, "failure")]
    text = f"Converged: {chain.sampler}, at least {chain.ess.min():,.0f} effective samples."
    return [*found, Finding(text, "fine")]


def _in_msun(ln_mass: float, error: float) -> str:
    power = int(ln_mass / np.log(10))
    low, middle, high = np.exp(ln_mass + error * np.array([-1, 0, 1])) / 10.0**power
    value, up, down = (to_precision(x, middle - low) for x in (middle, high - middle, middle - low))
    return f"{value} (+{up}, −{down}) × {_power_of_ten(power)} M☉"


def _power_of_ten(power: float) -> str:
    return "10" + str(round(power)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


def _where(result: Result) -> str:
    """Say at which observable and redshift the mass is quoted."""
    assert result.relation
    return "at {} {:g} and z = {:g}".format(result.relation.proxy.name, *result.relation.pivot)


def _cosmology_text(numbers: dict[str, Any]) -> str:
    cosmology = numbers["cosmology"]
    shown = ["omega_m", "sigma_8", "h0"]
    shown += [name for name, usual in (("w", -1), ("wa", 0)) if cosmology[name] != usual]
    values = ", ".join(f"{symbol(f'{COSMOLOGY_SECTION}--{x}')} = {cosmology[x]:.3g}" for x in shown)
    text = f"It assumes {values}."
    if varied := ", ".join(symbol(f"{COSMOLOGY_SECTION}--{x}") for x in cosmology["varied"]):
        text = f"It is marginalised over {varied}, about {values}."
    omega_m, sigma_8 = numbers["slopes"].values()
    if np.isnan(omega_m):
        return f"{text} Its slopes are unknown, since another module sets that cosmology."
    slopes = f"{signed(omega_m, 1)} with ln Ωₘ, {signed(sigma_8, 1)} with ln σ₈"
    return f"{text} Slopes of ln M: {slopes}."


def _headline(result: Result) -> list[Finding]:
    """Return one survey's mass with its cosmology and scatter; for gas, M500c and 1 - b too."""
    if result.relation is None:
        return []
    numbers, mass = result.headline, result.relation.at_pivot
    assumed = [*result.posterior.fixed, *result.set_by_prior]
    by_prior = any(name in assumed for name in _SCATTERS)
    texts = [
        f"Mean M200m = {_in_msun(*mass)} {_where(result)}: ln M = {with_error(*mass)}. "
        f"{_cosmology_text(numbers)} Single clusters scatter by {numbers['scatter']:.2f} in ln M"
        + (", as the prior has it." if by_prior else ".")
    ]
    if not result.posterior.data.proxy.is_optical:
        mass = result.relation.converted("M500c").at_pivot
        texts.append(f"Mean M500c = {_in_msun(*mass)} there.")
    if (bias := numbers["one_minus_b"]) and bias["unit"] is None:
        texts[-1] += f" The scaling relation has 1 − b = {with_error(bias['mean'], bias['sd'])}."
    elif bias:
        unit = f"{_power_of_ten(np.log10(bias['unit']))} M☉" if bias["unit"] > 1 else "M☉"
        texts[-1] += (
            f" The catalogue's own mass, read as {bias['definition']} in {unit}, over ours is "
            f"1 − b = {with_error(bias['mean'], bias['sd'])}."
        )
    return [Finding("BLIND. " * result.posterior.data.blind + x, "headline") for x in texts]


def worst_first(found: Iterable[Finding]) -> list[Finding]:
    """Put failures first, then cautions, and leave the rest in order."""
    return sorted(found, key=lambda each: (each.kind != "failure", each.kind != "caution"))


def _of_surveys(result: Result, *judges: Callable[[Result], list[Finding]]) -> list[Finding]:
    """Return the findings on each data file, numbered if there are several."""
    numbers: dict[Finding, list[str]] = {}
    for judge, (number, survey) in product(judges, enumerate(result.surveys, 1)):
        for each in judge(survey):
            numbers.setdefault(each, []).append(str(number))
    if len(result.surveys) == 1:
        return list(numbers)
    return [
        Finding(f"Survey{'s' * (len(own) > 1)} {', '.join(own)}: {each.text}", each.kind)
        for each, own in numbers.items()
    ]


@lru_cache(maxsize=MAX_CHAINS)
def checks(result: Result) -> list[Finding]:
    """Return the verdict on one chain but for its headline, the worst first."""
    sampling, data = _sampling(result), _of_surveys(result, _data)
    if not result.chain.converged:
        return worst_first(sampling + data)
    others = _priors(result) + _of_surveys(result, _information, _against_other_surveys)
    others += _each_likelihood(result) + data
    goodness = _goodness(result, all(each.kind != "failure" for each in sampling + others))
    found = [*_reproduction(result), *sampling, goodness, *others]
    found += _of_surveys(result, _selection, _of_statistics) + _same_sky(result) + _truth(result)
    quotable = all(each.kind != "failure" for each in found)
    return worst_first(_of_surveys(result, _against_published if quotable else _unquoted) + found)


def failures(result: Result) -> list[str]:
    """Return why a fit cannot be quoted; nothing if it can."""
    return [each.text for each in checks(result) if each.kind == "failure"]


def findings(result: Result) -> list[Finding]:
    """Return the whole verdict: what should worry the reader, any headline, and then the rest."""
    return worst_first(
        ([] if failures(result) else _of_surveys(result, _headline)) + checks(result)
    )


def require_quotable(result: Result) -> None:
    """Refuse a fit that fails the verdict."""
    if why := " ".join(failures(result)):
        raise InputError(f"The fit {result.label} cannot be quoted, so it gives no masses. {why}")


def unquotable_label(result: Result) -> str:
    """Return what must follow a chain's name in a table or figure, which may travel alone."""
    if not (result.chain.converged and failures(result.whole or result)):
        return ""
    return ", a reproduction" if result.reproduces else ", not to be quoted"
