"""How well w(theta) would calibrate a planned survey's masses, and what assembly bias does to it.

The fit is that of Baxter et al. (2016), Eq. 38, at fixed cosmology.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use

from clustercal.arrays import FloatArray, inverse_of
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.prior_box import progress
from clustercal.cosmology.universe import DEFAULT_K_MAX
from clustercal.data import Correlations, DataSet
from clustercal.errors import InputError
from clustercal.forecast.fiducial import Fiducial
from clustercal.forecast.fisher import shift_from_wrong_mean
from clustercal.forecast.planned import Population, planned_covariance, planned_rows, population
from clustercal.forecast.survey import OBSERVED_MASS, Survey
from clustercal.inference.fisher import derived_errors
from clustercal.model import Model
from clustercal.optimise import minimise, slopes
from clustercal.parameters import B_SCALING, MASS_RICHNESS
from clustercal.parts import Point, Value
from clustercal.selection.mass_richness import power_law_terms
from clustercal.selection.population import HaloOptions
from clustercal.statistics.projection import redshift_range

_PARAMETERS = (*MASS_RICHNESS, B_SCALING)
_STEP = 0.02
_FIT_RANGE = np.array([5.0, 2.0, 8.0])


@dataclass(frozen=True, eq=False)
class Calibration:
    """A forecast. Arrays follow `free`, and then the mean over all clusters of ln <M | richness>.

    `statistical` errors hold the halo bias fixed, and `total` ones allow for its error. `shift` is
    the linear estimate of what a fit that ignores assembly bias finds, minus the truth. `direct`
    is the fit itself, or None if it has no minimum.
    """

    survey: Survey
    clusters: Population
    rows: Correlations
    free: list[str]
    truth: FloatArray
    statistical: FloatArray
    total: FloatArray
    shift: FloatArray
    direct: FloatArray | None
    signal_to_noise: float


def forecast_calibration(survey: Survey, fiducial: Fiducial) -> Calibration:
    """Forecast the fit of the mass-richness relation to a survey's w(theta).

    Notes
    -----
    Assembly bias multiplies each sample's bias by the factor that Wu, Rozo & Wechsler (2008),
    Eq. 16, gives. The linear shift is their Eq. A9.
    """
    if survey.observable is OBSERVED_MASS or (settings := survey.wtheta) is None:
        raise InputError(
            f"{survey.name}: --wtheta needs the sections [richness] and [wtheta]. Use --survey "
            "DES_richness or SDSS_richness, or a copy of one."
        )
    rows = planned_rows(survey, settings)
    next(steps := iter(progress(range(5), "Forecast")))
    clusters = population(survey, fiducial, settings["sigma_z"])
    samples, truth = clusters.samples, np.append(clusters.relation, 0.0)
    z_max = redshift_range([sample.window for sample in samples])[1] + 0.02
    universe = stored_universe(fiducial.cosmology(), z_max, 2 * DEFAULT_K_MAX)
    # A slope needs two bins; with one it is held at the truth. So is the scatter, always.
    is_free = np.array([True, len(survey.ln_edges) > 2, len(survey.z_edges) > 2])
    axes = np.eye(len(truth))[[*is_free, False, True]]
    zero = np.zeros((1, len(axes)))

    def point(shifts: FloatArray) -> Point:
        columns = (truth + shifts @ axes).T[..., np.newaxis]
        return Point({p.key: x for p, x in zip(_PARAMETERS, columns, strict=True)}, universe)

    model = Model(DataSet(samples))
    model.use("mass_richness", HaloOptions(free_below=0, halo_bias=survey.halo_bias))
    bias = clusters.boost * model.clusters(point(zero)).bias[0]
    next(steps)
    rows = replace(rows, covariance=planned_covariance(survey, clusters, rows, universe, bias))
    next(steps)
    model = model.with_data(DataSet(samples, rows))

    def wtheta(shifts: FloatArray, boost: Value = 1.0) -> FloatArray:
        plain = model.clusters(at := point(shifts))
        return model.part("wtheta").predict(at, replace(plain, bias=boost * plain.bias))

    next(steps)
    [data] = wtheta(zero, clusters.boost)
    root = scipy.linalg.cholesky(rows.covariance, lower=True)

    def whitened(values: FloatArray) -> FloatArray:
        return scipy.linalg.solve_triangular(root, values.T, lower=True, check_finite=False).T

    next(steps)
    d_mean = whitened(slopes(wtheta, zero[0], _STEP))
    d_mean[-1] *= settings["halo_bias_error"]
    fisher = d_mean @ d_mean.T
    fisher[-1, -1] += 1
    statistical, reach = inverse_of(fisher[:-1, :-1]), _FIT_RANGE[is_free]

    def cost(shifts: FloatArray) -> FloatArray:
        residual = whitened(wtheta(np.pad(shifts, [(0, 0), (0, 1)])) - data)
        return np.vecdot(residual, residual) / 2

    direct, converged = minimise(cost, zero[0, :-1], statistical, 1e-5, (-reach, reach))
    next(steps, None)
    # Whitened rows are independent, so each is a block of its own with unit variance.
    excess, unit = whitened(data - wtheta(zero)[0])[:, np.newaxis], np.ones((len(data), 1, 1))
    shift = shift_from_wrong_mean(fisher[:-1, :-1], unit, d_mean[:-1, :, np.newaxis], excess)
    means = [s.nodes.weight @ power_law_terms(s.nodes.richness, s.nodes.z) for s in samples]
    mean_terms = np.average(means, axis=0, weights=clusters.counts)
    report = np.column_stack([np.eye(len(reach)), mean_terms[is_free]])
    return Calibration(
        survey=survey,
        clusters=clusters,
        rows=replace(rows, w=data, covariance_method="analytic"),
        free=[MASS_RICHNESS[index].name for index in np.flatnonzero(is_free)],
        truth=np.append(truth[:3][is_free], mean_terms @ truth[:3]),
        statistical=derived_errors(report, statistical),
        total=derived_errors(report, inverse_of(fisher)[:-1, :-1]),
        shift=shift @ report,
        direct=direct @ report if converged and np.all(np.abs(direct) < 0.999 * reach) else None,
        signal_to_noise=float(np.linalg.norm(whitened(data))),
    )
