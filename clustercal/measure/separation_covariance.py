"""Give the rows of xi(R, pi) their analytic covariance, with the amplitudes that they show."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use
from threadpoolctl import threadpool_limits

from clustercal.arrays import BoolArray, FloatArray
from clustercal.counting.jackknife import jackknife_covariance
from clustercal.data import DataSet
from clustercal.measure.analytic import GALAXY_LN_BIAS, _universe
from clustercal.measure.area import paired_areas
from clustercal.measure.excess import excess_modes
from clustercal.model import Model
from clustercal.optimise import least_squares
from clustercal.parameters import BOOST, galaxy_bias
from clustercal.parts import Point
from clustercal.selection.boost import trend_terms
from clustercal.selection.population import Clusters
from clustercal.statistics.wtheta.covariance import HIERARCHICAL_Q
from clustercal.statistics.xi_rp_pi import LineOfSight, SeparationCovariance
from clustercal.statistics.xi_rp_pi.covariance import geometry_terms, mask_modes
from clustercal.statistics.xi_rp_pi.merging import Merging, merge_sparse_rows

# Loose priors on ln(bias), its slopes with ln(richness) and ln(1 + z), the boost and the mask.
_CENTRE = np.array([1.1, 0.4, 1.0, 0.1, 0.0])
_WIDTH = np.array([0.7, 0.15, 1.5, 0.3, 0.1])
# Sample variance, as a share of xi, for weighing the rows before their covariance is known.
_ROUGH_SHARE = 0.1
_STEP = 1e-4
# Rows that are nearly all shot noise say little of their sample variance, so it counts as this.
_LEAST_SAMPLE_VARIANCE = 0.25


def add_separation_covariance(data: DataSet) -> DataSet:
    """Return `data` with the covariance of xi(R, pi), from a smooth fit to those rows.

    The fit has five numbers, so that no row's error follows its own noise. Galaxies add their
    biases, and a mask term for each of their two kinds of row.
    """
    measured: LineOfSight = data.require("line_of_sight")
    rows, probe = measured.rows, Model(data, None).part("line_of_sight")
    universe = _universe(data.samples)
    count = np.array([each.count for each in data.samples])
    design = trend_terms(data)
    design = np.column_stack([np.ones(len(count)), design - count @ design / count.sum()])
    area = float(paired_areas(data.require("wtheta")).max())
    keys, n_masks = [galaxy_bias(each.name).key for each in data.galaxies], 2 * bool(data.galaxies)
    centre = np.r_[_CENTRE, np.zeros(n_masks), np.full(len(keys), GALAXY_LN_BIAS)]
    width = np.r_[_WIDTH, np.full(n_masks, _WIDTH[4]), np.full(len(keys), _WIDTH[0])]
    of_galaxies = slice(len(centre) - len(keys), None)

    def predict(x: FloatArray) -> FloatArray:
        biases = dict(zip(keys, np.exp(x[:, of_galaxies].T[..., np.newaxis]), strict=True))
        point = Point({BOOST.key: x[:, 3:4], **biases}, universe)
        return probe.predict(point, Clusters(np.exp(x[:, :3] @ design.T)))

    def fit(whiten: Callable[[FloatArray], FloatArray], start: FloatArray) -> FloatArray:
        def residuals(x: FloatArray) -> FloatArray:
            misfit = (1 + predict(x)) * (1 + x[:, 4 + measured.galaxy_ends]) - 1 - rows.xi
            return np.hstack([whiten(misfit), (x - centre) / width])

        return least_squares(residuals, start, _STEP)[0].point

    def with_covariance(x: FloatArray) -> DataSet:
        bias, [xi] = np.exp(np.r_[design @ x[:3], x[of_galaxies]]), predict(x[np.newaxis])
        assert data.shot_noise is not None
        factors = SeparationCovariance(
            xi,
            bias,
            np.r_[np.diag(data.shot_noise), [each.noise for each in data.galaxies]],
            1 + HIERARCHICAL_Q * np.maximum(xi, 0),
            *geometry_terms(data, universe, area, bias, x[3]),
            modes=np.zeros((len(xi), 1)),
        )
        found = _with_factors(data, factors)
        return _with_factors(found, replace(factors, modes=_excess_modes(found)))

    # One thread keeps the file the same whatever the number of cores.
    with threadpool_limits(1, "blas"):
        usual = np.maximum(predict(centre[np.newaxis])[0], 0)
        rough_error = np.sqrt(rows.shot_variance * (1 + usual) + (_ROUGH_SHARE * usual) ** 2)
        x = fit(lambda misfit: misfit / rough_error, centre)
        found = with_covariance(x)
        if data.galaxies:
            # Their rows are mostly sample variance, which the rough errors lack where xi is small.
            merged, covariance, mask = _as_fitted(found)
            root = np.linalg.cholesky(covariance + mask)
            x = fit(lambda y: scipy.linalg.solve_triangular(root, merged(y).T, lower=True).T, x)
            found = _with_excess_crowding(with_covariance(x))
    return replace(found, line_of_sight=replace(found.require("line_of_sight"), realisations=None))


def _with_factors(data: DataSet, factors: SeparationCovariance) -> DataSet:
    return replace(data, line_of_sight=replace(data.require("line_of_sight"), factors=factors))


def _as_fitted(
    data: DataSet, keep: BoolArray | bool = True
) -> tuple[Merging, FloatArray, FloatArray]:
    """Return a fit's merging of some rows, their covariance, and what the mask adds to it."""
    measured: LineOfSight = data.require("line_of_sight")
    merged = merge_sparse_rows(data, np.full(len(measured.rows.xi), keep))
    mask = merged(mask_modes(data.tracers, measured).T)
    return merged, merged.covariance(measured), mask.T @ mask


def _with_excess_crowding(data: DataSet) -> DataSet:
    """Raise the sample variance of each kind of row with galaxies, if the jackknife's is larger.

    Notes
    -----
    A few dense regions can hold much of the galaxies' power on small scales, and so of the noise in
    every row. For our covariance C and the jackknife's J, the trace of C^-1 J is the chi2 to
    expect. It is precise, since it sums over hundreds of rows. The jackknife misses structures
    wider than its patches, so only the inner annuli count, and nothing is lowered.
    """
    measured: LineOfSight = data.require("line_of_sight")
    if (realisations := measured.realisations) is None:
        return data
    rows, factors, kind = measured.rows, measured.analytic, measured.galaxy_ends
    bare = replace(factors, modes=np.zeros((len(kind), 1)))
    shot = replace(measured, factors=replace(bare, crowding=np.zeros(len(kind))))
    inner, crowding = rows.r_min <= np.median(np.unique(rows.r_min)), factors.crowding.copy()
    for ends in np.unique(kind[inner & (kind > 0)]):
        merged, covariance, mask = _as_fitted(data, inner & (kind == ends))
        inverse, size = np.linalg.inv(covariance + mask), len(covariance)
        excess = np.sum(inverse * (jackknife_covariance(merged(realisations)) - covariance))
        sample_variance = merged.covariance(replace(measured, factors=bare)) - merged.covariance(
            shot
        )
        share = max(np.sum(inverse * sample_variance), _LEAST_SAMPLE_VARIANCE * size)
        crowding[kind == ends] *= np.sqrt(1 + max(excess, 0) / share)
    raised = _with_factors(data, replace(bare, crowding=crowding))
    return _with_factors(data, replace(bare, crowding=crowding, modes=_excess_modes(raised)))


def _excess_modes(data: DataSet) -> FloatArray:
    """Return modes [row, mode] for any scatter in amplitude that only the jackknife finds."""
    measured: LineOfSight = data.require("line_of_sight")
    if measured.realisations is None:
        return measured.analytic.modes
    rows, slices = measured.rows, np.array([each.slice_index for each in data.tracers])
    ends, kind, shapes = slices[[rows.first, rows.second]], measured.galaxy_ends, []
    for index in np.unique(ends):
        share = (ends == index).mean(axis=0)
        kinds = np.unique(kind[share == 1] if np.any(share == 1) else 0)
        shapes.append(measured.analytic.xi * share * (kind == kinds[:, np.newaxis]))
    merged, covariance, mask = _as_fitted(data)
    realisations = merged(measured.realisations)
    return excess_modes(
        shapes, merged, covariance, lambda x: jackknife_covariance(realisations @ x), mask
    )
