"""Describe a catalogue's observable, and choose its pivot."""

from collections.abc import Sequence

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.columns import RICHNESS as USUAL_NAMES
from clustercal.catalogs.columns import plain
from clustercal.catalogs.loading import ClusterFile
from clustercal.data.proxy import (
    PIVOT_RICHNESS,
    PIVOT_Z,
    RICHNESS,
    Proxy,
    is_central,
    pivot_coordinates,
)
from clustercal.errors import InputError
from clustercal.parameters import ALPHA, BETA, BOOST, BOOST_RICHNESS_SLOPE, BOOST_Z_SLOPE, LN_A

# The median of any optical finder's number of galaxies lies within these.
_GALAXIES = (4.0, 200.0)
# A given pivot may lie this factor beyond the clusters. Further off, it is in another unit.
_PIVOT_REACH = 4.0


def _typical(values: FloatArray) -> float:
    return float(f"{np.median(values):.2g}")


def describe_proxy(
    clusters: Catalogue,
    source: ClusterFile,
    pivot: float | None = None,
    pivot_z: float | None = None,
    edges: Sequence[float] = (),
) -> Proxy:
    """Return the observable of the measured clusters, with any pivots that the config gives.

    Other pivots are redMaPPer's where those are central, and else the medians. Both go by the
    clusters that models describe, which the `edges` of the richness bins decide.
    """
    values, z = (clusters[name].astype(float) for name in ("richness", "z"))
    counts = source.selection == "optical" and _GALAXIES[0] <= np.median(values) <= _GALAXIES[1]
    lower = [edge for edge in edges[:-1] if counts and RICHNESS.describes(edge, None)]
    modelled = values >= min(lower, default=0)
    modelled |= not modelled.any()
    central = is_central((PIVOT_RICHNESS, PIVOT_Z), pivot_coordinates(values, z)[modelled])
    if pivot is None:
        pivot = PIVOT_RICHNESS if central[0] else _typical(values[modelled])
    elif not values.min() / _PIVOT_REACH <= pivot <= values.max() * _PIVOT_REACH:
        raise InputError(
            f"[bins] pivot = {pivot:g}, but the clusters span {values.min():.3g} to "
            f"{values.max():.3g}. Give it in their unit, or leave it out."
        )
    if pivot_z is None:
        pivot_z = PIVOT_Z if central[1] else _typical(z[modelled])
    column = "" if plain(source.richness) in USUAL_NAMES[0] else source.richness
    return Proxy(pivot, pivot_z, source.selection, source.label or column, bool(counts))


def proxy_notes(proxy: Proxy) -> list[str]:
    """Say what is assumed of an optical observable that is no number of galaxies."""
    if proxy.counts_galaxies or not proxy.is_optical:
        return []
    return [
        f"With values near {proxy.pivot:.2g}, {proxy.name} is not a number of galaxies, so models "
        "give it no Poisson scatter and its poorest bins no free bias. If these are SZ or X-ray "
        "clusters, set [clusters] selection = gas."
    ]


def truth_at_pivot(truth: dict[str, float], proxy: Proxy) -> dict[str, float]:
    """Move a mock's amplitudes from the usual pivot, at which its catalogue states them."""
    offsets = np.log([proxy.pivot / PIVOT_RICHNESS, (1 + proxy.pivot_z) / (1 + PIVOT_Z)])
    if not offsets.any():
        return truth
    if not proxy.counts_galaxies:
        return {}
    ln_a, alpha, beta, boost, *boost_slopes = (
        f"{each.section}--{each.name}"
        for each in (LN_A, ALPHA, BETA, BOOST, BOOST_RICHNESS_SLOPE, BOOST_Z_SLOPE)
    )
    a, *bias_slopes = (f"bias_richness--{name}" for name in ("a", "alpha", "beta"))
    moved = dict(truth)
    for name, slopes in ((ln_a, (alpha, beta)), (boost, boost_slopes), (a, bias_slopes)):
        if name in truth:
            shift = float(offsets @ [truth.get(each, 0.0) for each in slopes])
            moved[name] = truth[name] + shift if name == ln_a else truth[name] * np.exp(shift)
    return moved
