"""The mass that a quotable fit gives, with all that must be quoted beside it."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from clustercal.config import recorded_section
from clustercal.data import DataSet
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.report.page import Finding
from clustercal.report.response import cosmology_slopes
from clustercal.report.results import BY_PRIOR, MAX_CHAINS, Result
from clustercal.report.tables import signed, symbol, to_precision, with_error

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_SCATTERS = (
    "mass_richness--sigma",
    "richness_mass--scatter",
    "occupation--scatter",
    "richness_model--scatter",
)
# An observable above this is in Msun. A smaller one is in some power of ten of that.
_IN_MSUN = 1e12


def _in_msun(ln_mass: float, error: float) -> str:
    power = int(ln_mass / np.log(10))
    low, middle, high = np.exp(ln_mass + error * np.array([-1, 0, 1])) / 10.0**power
    value, above, below = (
        to_precision(x, middle - low) for x in (middle, high - middle, middle - low)
    )
    return f"{value} (+{above}, −{below}) × 10{str(power).translate(_SUPERSCRIPTS)} M☉"


def where(result: Result) -> str:
    """Say at which observable and redshift the mass is quoted."""
    assert result.relation
    return "at {} {:g} and z = {:g}".format(result.relation.proxy.name, *result.relation.pivot)


def own_definition(data: DataSet) -> str | None:
    """Return which mass a gas sample's observable is, by its label or column; None if it is none.

    Planck's MSZ and a bare M500 are M500c.
    """
    column = recorded_section(data.config, "clusters").get("richness", "")
    found = re.search(
        r"(?<!lu)m(?:ass)?_?(?:sz_?)?(500|200m?|sz)", f"{data.proxy.symbol} {column}".lower()
    )
    if data.proxy.is_optical or not found:
        return None
    return {"200": "M200c", "200m": "M200m"}.get(found[1], "M500c")


def hydrostatic_bias(result: Result) -> dict[str, Any] | None:
    """Return 1 - b, the catalogue's own mass over the mean true one at the pivot, if it has one.

    Its `unit` in Msun is the power of ten that brings the two nearest. An SZ relation has 1 - b as
    a parameter, and no unit. Blind data give none.
    """
    data, relation, chain = result.posterior.data, result.relation, result.chain
    if data.survey.noise and not data.blind and result.relation_names[0] in chain.names:
        index = chain.names.index(result.relation_names[0])
        return {
            "mean": chain.mean[index],
            "sd": chain.sd[index],
            "definition": "M500c",
            "unit": None,
        }
    if relation is None or data.blind or not (definition := own_definition(data)):
        return None
    ln_mass, error = relation.in_each_definition(result.cosmology)[definition]
    own = relation.pivot[0]
    unit = 1.0 if own > _IN_MSUN else 10.0 ** round((ln_mass - np.log(own)) / np.log(10))
    ratio = own * unit / np.exp(ln_mass)
    return {"mean": ratio, "sd": ratio * error, "definition": definition, "unit": unit}


@lru_cache(maxsize=MAX_CHAINS**2)
def mass_at_pivot(result: Result) -> dict[str, Any]:
    """Return the numbers of one survey's headline, as summary.json has them."""
    relation, assumed = result.relation, result.assumed
    assert relation
    prefix = f"{COSMOLOGY_SECTION}--"
    return dict(
        zip(("richness", "z", "ln_m200m", "sd"), (*relation.pivot, *relation.at_pivot), strict=True)
    ) | {
        "scatter": float(relation.at(*map(np.array, relation.pivot)).scatter),
        "slopes": cosmology_slopes(result.posterior, result.chain, result.draws, relation.pivot),
        "cosmology": {
            "omega_m": assumed.omega_m,
            "sigma_8": assumed.sigma_8,
            "h0": assumed.h0,
            "w": result.cosmology.w,
            "wa": result.cosmology.wa,
            "varied": [x.removeprefix(prefix) for x in result.chain.names if x.startswith(prefix)],
        },
        "one_minus_b": hydrostatic_bias(result),
    }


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
    return (
        f"{text} Slopes of ln M: {signed(omega_m, 1)} with ln Ωₘ, {signed(sigma_8, 1)} with ln σ₈."
    )


def headline(result: Result) -> list[Finding]:
    """Return one survey's mass with its cosmology and scatter; for gas, M500c and 1 - b too."""
    if result.relation is None:
        return []
    numbers, mass = mass_at_pivot(result), result.relation.at_pivot
    by_prior = any(
        result.roles.get(name) == BY_PRIOR or name in result.posterior.fixed for name in _SCATTERS
    )
    texts = [
        f"Mean M200m = {_in_msun(*mass)} {where(result)}: ln M = {with_error(*mass)}. "
        f"{_cosmology_text(numbers)} Single clusters scatter by {numbers['scatter']:.2f} in ln M"
        + (", as the prior has it." if by_prior else ".")
    ]
    if not result.posterior.data.proxy.is_optical:
        mass = result.relation.converted("M500c", result.cosmology).at_pivot
        texts.append(f"Mean M500c = {_in_msun(*mass)} there.")
    if (bias := numbers["one_minus_b"]) and bias["unit"] is None:
        texts[-1] += f" The scaling relation has 1 − b = {with_error(bias['mean'], bias['sd'])}."
    elif bias:
        power = str(round(np.log10(bias["unit"]))).translate(_SUPERSCRIPTS)
        unit = f"10{power} M☉" if bias["unit"] > 1 else "M☉"
        texts[-1] += (
            f" The catalogue's own mass, read as {bias['definition']} in {unit}, over ours is "
            f"1 − b = {with_error(bias['mean'], bias['sd'])}."
        )
    return [Finding("BLIND. " * result.posterior.data.blind + x, "headline") for x in texts]
