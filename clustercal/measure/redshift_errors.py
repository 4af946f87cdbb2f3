"""Calibrate the photo-z errors on the clusters that also have a spectrum."""

from dataclasses import replace

import numpy as np
from numpy.polynomial import Polynomial
from scipy.spatial import KDTree

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.clustering.points import unit_vectors
from clustercal.data.line_of_sight import (
    CATALOGUE_SCALE_ERROR,
    GUESSED_SCALE_ERROR,
    RedshiftErrors,
    fiducial_distance,
)

FEWEST_SPECTRA = 30
_SPECTRA_PER_ORDER = 300
_SPECTRA_PER_SHELL = 100
_CLIP = 3.0  # standard deviations
# Clusters without a spectrum need not be quite like those with one.
_LEAST_SCALE_ERROR = 0.05
_NEIGHBOURS = 8
_CLOSE = 60.0  # Mpc; the pairs that make the core of the correlation
_FEWEST_PAIRS = 200


def _has_spectrum(clusters: Catalogue) -> BoolArray:
    z_spec = clusters.z_spec
    return np.zeros(len(clusters), dtype=bool) if z_spec is None else np.isfinite(z_spec)


def _calibrators(clusters: Catalogue) -> Catalogue:
    return clusters.select(_has_spectrum(clusters) & (clusters["z_err"] > 0))


def _deviates(clusters: Catalogue) -> FloatArray:
    return (clusters["z_spec"] - clusters["z"].astype(float)) / clusters["z_err"]


def _robust_spread(values: FloatArray) -> float:
    return float(1.4826 * np.median(np.abs(values - np.median(values))))


def photoz_offset(clusters: Catalogue) -> Polynomial:
    """Return the mean of z_spec - z as a function of the photo-z; zero with too few spectra."""
    known = _calibrators(clusters)
    if len(known) < FEWEST_SPECTRA:
        return Polynomial([0.0])
    x = _deviates(known)
    known = known.select(np.abs(x - np.median(x)) <= _CLIP * _robust_spread(x))
    z, order = known["z"].astype(float), min(len(known) // _SPECTRA_PER_ORDER, 2)
    domain = [z.min(), z.max() + 1e-6]
    return Polynomial.fit(z, known["z_spec"] - z, order, domain=domain, w=1 / known["z_err"])


def without_offset(clusters: Catalogue, offset: Polynomial) -> Catalogue:
    """Return the clusters with `offset` added to each photo-z."""
    if not offset.coef.any():
        return clusters
    z = clusters["z"].astype(float)
    return replace(clusters, z=z + offset(np.clip(z, *offset.domain)) * (clusters["z_err"] > 0))


def _core_and_tail(x: FloatArray) -> tuple[float, float, float]:
    """Fit two centred Gaussians by expectation-maximisation: core width, tail share, tail width."""
    core = max(_robust_spread(x), 1e-3)
    width, share = core * np.array([1.0, 3.0]), np.array([0.95, 0.05])
    for _ in range(200):
        exponent = -((x[:, np.newaxis] / width) ** 2) / 2
        weight = share / width * np.exp(exponent - exponent.max(axis=1, keepdims=True)) + 1e-300
        weight /= weight.sum(axis=1, keepdims=True)
        share = weight.mean(axis=0)
        width = np.sqrt(x**2 @ weight / weight.sum(axis=0)).clip(1e-3)
        # A tail much like the core could trade places with it.
        width[1] = max(width[1], 2 * width[0])
    return float(width[0]), float(share[1]), float(width[1])


def _neighbour_correlation(positions: FloatArray, values: FloatArray, reach: float) -> float:
    """Return the correlation of a quantity between near neighbours, or 0 with too few of them."""
    if values.std() == 0:
        return 0.0
    distance, other = KDTree(positions).query(
        positions, _NEIGHBOURS + 1, distance_upper_bound=reach
    )
    own, rank = np.nonzero(np.isfinite(distance[:, 1:]))
    if len(own) < 2 * _FEWEST_PAIRS:
        return 0.0
    scaled = (values - values.mean()) / values.std()
    return float(np.clip(np.mean(scaled[own] * scaled[other[own, rank + 1]]), 0, 1))


def _positions(clusters: Catalogue, z: FloatArray) -> FloatArray:
    return (unit_vectors(clusters.points) * fiducial_distance(z)).T


def calibrate_errors(
    clusters: Catalogue, sample: IntArray, offset: Polynomial, guessed: bool
) -> RedshiftErrors:
    """Describe the redshifts of the measured clusters, whose photo-z still have the `offset`.

    `guessed` says that their errors are one number from the config, not the catalogue's own.
    """
    has, weight = _has_spectrum(clusters), clusters["weight"]
    fraction = np.bincount(sample, weight * has) / np.bincount(sample, weight)
    # Neighbours on the sky, whatever their redshifts, show how patchy the spectra are.
    patchiness = _neighbour_correlation(
        _positions(clusters, clusters["z"]), has - fraction[sample], 2 * _CLOSE
    )
    known = _calibrators(clusters)
    if len(known) < FEWEST_SPECTRA:
        error = GUESSED_SCALE_ERROR if guessed else CATALOGUE_SCALE_ERROR
        return RedshiftErrors(fraction, patchiness, scale_error=error)
    x = _deviates(without_offset(known, offset))
    scale, tail_fraction, tail_scale = _core_and_tail(x)
    clipped = np.clip(x / scale, -_CLIP, _CLIP)
    # Near the ends of the sample's range of photo-z, all errors at one true redshift lean one way.
    shell = np.argsort(np.argsort(known["z_spec"])) // _SPECTRA_PER_SHELL
    clipped -= (np.bincount(shell, clipped) / np.bincount(shell))[shell]
    return RedshiftErrors(
        spec_fraction=fraction,
        patchiness=patchiness,
        spectra=len(known),
        offset=float(np.mean(offset(np.clip(known["z"], *offset.domain)))),
        scale=scale,
        scale_error=float(np.hypot(len(known) ** -0.5, _LEAST_SCALE_ERROR)),
        tail_fraction=tail_fraction,
        tail_scale=tail_scale,
        correlation=_neighbour_correlation(_positions(known, known["z_spec"]), clipped, _CLOSE),
    )
