"""Predictions and likelihoods: of profiles, after McClintock et al. (2019), and of masses."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from numpy.polynomial.legendre import leggauss

from clustercal import parameters as params
from clustercal.arrays import Arrays, BoolArray, FloatArray
from clustercal.cosmology.universe import HUBBLE_DISTANCE, Universe
from clustercal.data import DataSet
from clustercal.errors import InputError, log
from clustercal.halos import profiles as halo_profiles
from clustercal.halos.profiles import PROFILES, RADII, Profile, Projector, own_profile
from clustercal.parameters import BOOST, LENSING, LENSING_TRANSITION, OWN_BOOST, Parameter
from clustercal.parts import Context, Point, option, with_axes
from clustercal.plugins import resolve
from clustercal.selection.boost import purity, sample_boost, sample_tidal, trend_terms
from clustercal.selection.population import Clusters, StackHalos
from clustercal.statistics import lensing
from clustercal.statistics.base import Statistic, deferred
from clustercal.statistics.lensing import Profiles, inverse_critical_density
from clustercal.statistics.likelihood import (
    EDGE_TOLERANCE,
    Likelihood,
    Noise,
    build_likelihood,
    cut_for_each,
    with_noise,
)

# The radii over which the model has been tested, in physical Mpc.
_LEAST_VALIDATED, _MOST_VALIDATED = 0.2, 30.0
# The concentration over that of Duffy et al. (2008) at this pivot in Msun/h, and its power of mass.
_CONCENTRATION_LAW, _PIVOT_MASS = (params.CONCENTRATION, params.CONCENTRATION_SLOPE), 2e14
# Gauss-Hermite nodes and weights, for the mean over the scatter of ln M within a stack.
_DEVIATES, _SHARES = hermegauss(4)
# d ln b / d ln M. It only shares a stack's mean bias among its halos, so it may be rough.
_BIAS_SLOPE = 0.36
_BOOST_SCALES = np.geomspace(0.01, 10, 400)  # Mpc
# The surrogate's errors in the matter's correlation count for less where no profile reaches.
_RELEVANCE = 1 / (1 + (RADII / 50) ** 2) ** 2


def fit_boost(
    boost: lensing.BoostFactors | None, radii: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the smooth boost factor at some radii, and its covariance.

    Notes
    -----
    McClintock et al. (2019) take 1 + B0 times the shape of a projected NFW profile of scale Rs.
    Both are integrated out, B0 exactly and ln Rs on a grid.
    """
    if boost is None:
        return np.ones(len(radii)), np.zeros((len(radii), len(radii)))
    measured, wanted = (
        halo_profiles.nfw_surface_shape(each / _BOOST_SCALES[:, np.newaxis])
        for each in (boost.radius, radii)
    )
    weighted = np.linalg.solve(boost.covariance, measured.T).T
    precision = np.vecdot(weighted, measured)
    amplitude = weighted @ (boost.value - 1) / precision
    gain = amplitude**2 * precision / 2
    chance = np.exp(gain - gain.max())
    chance /= chance.sum()
    mean = chance * amplitude @ wanted
    square = (wanted.T * chance * (amplitude**2 + 1 / precision)) @ wanted
    return 1 + mean, square - np.outer(mean, mean)


def source_distance(universe: Universe, z: FloatArray) -> FloatArray:
    """Return comoving distances. Beyond the universe's table, dark energy keeps its density."""
    end = min(universe.z[-1], universe.z_power[-1])
    inside, (nodes, weights) = np.minimum(z, end), leggauss(8)
    beyond = end + np.outer(z - inside, nodes + 1) / 2
    matter = universe.omega_m * (universe.h0 / HUBBLE_DISTANCE) ** 2
    square = universe.distance_slope(end) ** -2 + matter * ((1 + beyond) ** 3 - (1 + end) ** 3)
    return universe.distance(inside) + (z - inside) / 2 * (square**-0.5 @ weights)


class _Tables(NamedTuple):
    """What profiles need of a cosmology, indexed [stack, z] and then by `RADII`.

    `r` holds the true comoving radii that the measurement took for `RADII`. `weight` turns xi
    there into each redshift's part of the density that the measurement would have seen.
    In a batch of cosmologies each has a first axis of points, and the two constants are columns.
    """

    r: FloatArray
    correlation: FloatArray
    weight: FloatArray
    mean_density: FloatArray
    h0: FloatArray


@dataclass(frozen=True)
class ProfileOptions:
    """The section [profiles_like]: the model of the profiles, and the rows that are fitted."""

    r_min: tuple[float, ...] = option(
        (_LEAST_VALIDATED,),
        "Bins that start below this are left out, in physical Mpc: one, or one for each stack. "
        "inf leaves a stack out",
    )
    r_max: tuple[float, ...] = option(
        (_MOST_VALIDATED,), "Bins that end beyond this are left out, likewise"
    )
    richness_min: float | None = option(
        None, "Stacks that start below this are left out; unset, 20 for a count of galaxies"
    )
    richness_radius: Literal["physical", "comoving"] = option(
        "physical",
        "The radius that scales the offsets: physical, as redMaPPer's is, or comoving, as in the "
        "code of McClintock et al.",
    )
    profile: str = option("nfw", "The matter about a halo: nfw, splashback, or my.py:function")


class ProfileProbe(Statistic):
    """Predicts DeltaSigma as it was measured: in the data's units, for the cosmology they assume.

    `kept` marks the rows within the options' cuts. `covariance` is that of all rows, with the
    error of the boost factors added, and that of any source bin's parameter that has no range.
    """

    title, measures = "lensing profiles", "lensing"
    own_cautions = ("The stacks",)
    likelihood = "lensing.prediction:ProfileLikelihood"
    measure = deferred("lensing.measurement:measure")
    add_covariance = deferred("lensing.measurement:add_covariance")
    blind = deferred("lensing.measurement:blind")
    summary = deferred("lensing.measurement:summary")
    figures = deferred("lensing.report:profiles_plot")
    null_tests = deferred("lensing.report:shear_tests")
    findings = deferred("lensing.report:profile_findings")
    bin_masses = deferred("lensing.report:profile_masses")

    Options = ProfileOptions
    _of_selection = (params.UNCLUSTERED, params.FALSE_SHARE, *params.BOOST_LAW, *params.TIDAL_LAW)
    parameters = (*LENSING, *LENSING_TRANSITION, *OWN_BOOST, *_of_selection)

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options)
        self.rows: Profiles = self.data.require("profiles")
        need_boost = (*LENSING_TRANSITION, *OWN_BOOST)
        if BOOST.key not in context.ranges and any(x.key in context.ranges for x in need_boost):
            raise InputError(
                "[lensing] transition, own_boost and their slopes do nothing without "
                "[selection_bias] boost. Add that, or remove them."
            )
        self.profile: Profile = resolve(PROFILES, self.options.profile, "profile", own_profile)
        idle = () if self.profile.uses_concentration else _CONCENTRATION_LAW
        self.parameters = (*self.profile.parameters, *(x for x in self.parameters if x not in idle))
        self.trends = trend_terms(self.data, self.rows.stacks)
        nodes, mean_z = [stack.nodes for stack in self.rows.stacks], self.rows.mean_z
        variance = np.array([each.weight @ each.z**2 for each in nodes]) - mean_z**2
        # Two redshifts stand for each stack's, with their mean and variance.
        self.z = mean_z[:, np.newaxis] + np.outer(np.sqrt(np.abs(variance)), [-1, 1])
        richness = np.array([each.weight @ each.richness for each in nodes])
        self.richness = richness / self.data.proxy.unit
        self.source_z = np.array([stack.source_z for stack in self.rows.stacks])
        self.calibration = np.array([stack.calibration for stack in self.rows.stacks])

        # The data's lengths over physical ones.
        unit = (1 + mean_z) ** self.rows.comoving
        expansion = (1 + mean_z) ** (self.options.richness_radius == "comoving")
        radius = halo_profiles.richness_radius(self.richness) / self.rows.h0
        self.richness_radius = radius * unit / expansion
        distances = self.rows.distance(mean_z), self.rows.distance(self.source_z)
        self.inverse_critical = inverse_critical_density(mean_z, *distances) * unit**2
        self.kept = self._within_cuts(unit)
        self._plan_annuli()
        self._plan_source_bins()
        self.tables = context.per_cosmology(
            "profiles",
            self._arrays,
            self._tables,
            z_max=self.z.max(),
            tolerance={"correlation": 0.01, "geometry": 0.001, "constants": 0.001},
            signed=["correlation"],
            batched=True,
        )

    def _within_cuts(self, unit: FloatArray) -> BoolArray:
        """Say which rows pass the cuts, given each stack's lengths over physical ones."""
        rows, cuts, proxy = self.rows, self.options, self.data.proxy
        name, lowest = "[profiles_like] r_min, like r_max,", proxy.lowest(cuts.richness_min)
        low, high = (cut_for_each(x, len(unit), name, "stacks") for x in (cuts.r_min, cuts.r_max))
        kept = np.array([proxy.describes(x.richness_range[0], lowest) for x in rows.stacks])
        kept = kept[rows.stack] & (EDGE_TOLERANCE * rows.r_min >= (low * unit)[rows.stack])
        kept &= rows.r_max <= EDGE_TOLERANCE * (high * unit)[rows.stack]
        if not kept.any():
            raise InputError(
                f"No lensing bin lies wholly between r_min = {low.min():g} and r_max = "
                f"{high.max():g} Mpc, within its stack's own cuts and above richness_min = "
                f"{lowest:g}. Widen the cuts."
            )
        return kept

    def _plan_annuli(self) -> None:
        """Choose nodes that average each annulus by area, and fit the boost factors on them."""
        rows, (x, weight) = self.rows, leggauss(3)
        annuli, annulus = np.unique(np.c_[rows.r_min, rows.r_max], axis=0, return_inverse=True)
        radii = annuli[:, :1] * (annuli[:, 1:] / annuli[:, :1]) ** ((x + 1) / 2)
        area = weight * radii**2 / (radii**2 @ weight)[:, np.newaxis]
        self.project = Projector.onto(radii.ravel())
        self.index = (rows.stack * len(annuli) + annulus)[:, np.newaxis] * len(x) + range(len(x))
        self.average, self.covariance = area[annulus], rows.covariance.copy()
        for number, stack in enumerate(rows.stacks):
            own = np.flatnonzero(rows.stack == number)
            boost, covariance = fit_boost(stack.boost, radii[annulus[own]].ravel())
            self.average[own] /= boost.reshape(len(own), -1)
            slope = rows.delta_sigma[own] / boost[1::3]
            self.covariance[np.ix_(own, own)] += np.outer(slope, slope) * covariance[1::3, 1::3]

    def _plan_source_bins(self) -> None:
        """Take each source bin's parameters from the values file, or else marginalise over them.

        Notes
        -----
        The profiles are linear in these, and their priors are Gaussian. So to marginalise over one
        is to add the outer product of the change that its width makes. That change is taken from
        a smooth fit, since noisy data would bias the masses low.
        """
        self.source_trends: dict[Parameter, FloatArray] = {}
        if bins := self.rows.sources:
            self.source_trends = dict(zip(bins.parameters, bins.trends.T, strict=True))
            self.parameters = (*self.parameters, *bins.parameters)
            left_out = [each.key not in self.context.ranges for each in bins.parameters]
            changes = bins.smooth[:, np.newaxis] * bins.trends * bins.errors * left_out
            self.covariance += changes @ changes.T

    def _arrays(self, universe: Universe) -> Arrays:
        """Return the part of `_Tables` that the surrogate learns."""
        rows, z, source_z = self.rows, self.z, self.source_z[:, np.newaxis]
        lens, source = universe.distance(z), source_distance(universe, self.source_z)[:, np.newaxis]
        assumed = inverse_critical_density(z, rows.distance(z), rows.distance(source_z))
        # A radius is an angle, and an amplitude a shear, each times a function of cosmology.
        distance_ratio = lens / rows.distance(z)
        shear_ratio = inverse_critical_density(z, lens, source) / assumed
        expansion = (1 + z) ** (not rows.comoving)
        stretch = distance_ratio * expansion
        share = rows.weight(z, source_z)
        share /= share.sum(axis=1, keepdims=True)
        density = universe.mean_density / lensing.PC2_PER_MPC2 * expansion**2 * stretch
        radii = np.outer(stretch, RADII)
        correlation = halo_profiles.matter_correlation(universe, z.ravel(), radii)
        return {
            "correlation": correlation.reshape(*z.shape, -1) * _RELEVANCE,
            "geometry": np.array([stretch, share * shear_ratio * density]),
            "constants": np.array([universe.mean_density, universe.h0]),
        }

    @staticmethod
    def _tables(arrays: Arrays) -> _Tables:
        stretch, weight = np.moveaxis(arrays["geometry"], -3, 0)[..., np.newaxis]
        r = stretch * RADII
        correlation = arrays["correlation"] / (_RELEVANCE * r**2) * halo_profiles.TWO_HALO_TAPER
        return _Tables(r, correlation, weight * RADII**2, *np.split(arrays["constants"], 2, -1))

    def _correlation(self, point: Point, halos: StackHalos, tables: _Tables) -> FloatArray:
        """Return the stacks' mean correlation with matter, indexed [..., stack, z, r].

        Notes
        -----
        Four halos stand for each stack's log-normal distribution of mass (Gauss-Hermite).
        """
        # Each is indexed [..., stack, z, halo, r].
        mean, scatter, bias = with_axes(*halos, count=3)
        mean_density, h0 = with_axes(tables.mean_density, tables.h0, count=3)
        values = point.each((*_CONCENTRATION_LAW, *self.profile.parameters))
        amplitude, slope, *own = with_axes(*values, count=3)
        deviates, z = _DEVIATES[:, np.newaxis], self.z[..., np.newaxis, np.newaxis]
        mass = mean * np.exp(scatter * (deviates - scatter / 2))
        duffy = halo_profiles.duffy08_concentration(mass * h0, z)
        correlation = self.profile.correlation(
            *own,
            r=tables.r[..., np.newaxis, :],
            mass=mass,
            z=z,
            concentration=duffy * amplitude * (mass * h0 / _PIVOT_MASS) ** slope,
            r200m=halo_profiles.halo_radius(mass, mean_density),
            mean_density=mean_density,
            bias=bias * np.exp(_BIAS_SLOPE * scatter * (deviates - _BIAS_SLOPE * scatter / 2)),
            xi_matter=tables.correlation[..., np.newaxis, :],
            h0=h0,
        )
        return (_SHARES / _SHARES.sum()) @ correlation

    def _selected(
        self, correlation: FloatArray, point: Point, bias: FloatArray, tables: _Tables
    ) -> FloatArray:
        """Return `_correlation` for the halos that the finder selects.

        Notes
        -----
        Projection keeps only k_parallel = 0, where the finder's kernel is 1. So on large scales
        the profile gains the fraction B = boost - tidal / (3 b), as w(theta)'s bias does.

        The halos that point at us, and the neighbours in front and behind, lens at every radius.
        So the whole profile gains own_boost B, if that is positive. The rest of B comes from the
        two-halo term alone, which fades within `transition`. The neighbours are themselves halos,
        so that part is steeper than matter's correlation, by (10 Mpc/h / r)^two_halo_tilt.
        """
        tidal = sample_tidal(point, self.trends)
        large_scale = sample_boost(point, self.trends) - tidal / (3 * bias)
        share, richness_slope, z_slope = point.each(OWN_BOOST)
        # Slopes that multiplied the share would have more room at low shares, and so favour them.
        share = share + richness_slope * self.trends[:, 0] + z_slope * self.trends[:, 1]
        own = share * np.maximum(large_scale, 0)
        everywhere, outside, h0 = with_axes(own, (large_scale - own) * bias, tables.h0, count=2)
        radius, slope, tilt = with_axes(*point.each(LENSING_TRANSITION), count=2)
        r = h0 * tables.r  # Mpc/h
        two_halo = tables.correlation * (10 / r) ** tilt / (1 + (radius / r) ** slope)
        return (1 + everywhere) * correlation + outside * two_halo

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return DeltaSigma in every row, in Msun / pc^2."""
        if clusters.stacks is None:
            raise InputError("Lensing profiles need masses. Use mass_richness or richness_mass.")
        tables = self.tables(point.cosmology)
        correlation = self._correlation(point, clusters.stacks, tables)
        if point.has(BOOST) or point.has(params.TIDAL):
            correlation = self._selected(correlation, point, clusters.stacks.bias, tables)
        miscentred, offset = point.each((params.MISCENTRED, params.OFFSET))
        offsets = halo_profiles.miscentring(miscentred, offset * self.richness_radius)
        sigma, delta_sigma = self.project((correlation * tables.weight).sum(axis=-2), offsets)
        # Sources show the reduced shear. The floor is reached only where lensing is strong.
        reduced = delta_sigma / np.maximum(1 - sigma * self.inverse_critical[:, np.newaxis], 0.2)
        scale = purity(point) * (self.calibration + point.get(params.MULTIPLICATIVE_BIAS))
        reduced = reduced * scale[..., np.newaxis]
        rows = np.vecdot(reduced.reshape(*reduced.shape[:-2], -1)[..., self.index], self.average)
        return rows * (1 + sum(point.get(x) * trend for x, trend in self.source_trends.items()))


class ProfileLikelihood(Likelihood):
    """A Gaussian in DeltaSigma, within the cuts."""

    name = "profiles"
    Options = ProfileOptions

    def __init__(self, statistic: ProfileProbe, options: ProfileOptions) -> None:
        super().__init__(statistic, options)
        if np.min(options.r_min) < _LEAST_VALIDATED or np.max(options.r_max) > _MOST_VALIDATED:
            log.warning(
                f"Caution: [profiles_like] asks for radii beyond {_LEAST_VALIDATED:g} to "
                f"{_MOST_VALIDATED:g} physical Mpc, where the model is not validated."
            )
        self.needs = {"stacks": len(statistic.rows.stacks)}
        self.keep, fitted = statistic.kept, np.ix_(statistic.kept, statistic.kept)
        rows, covariance = statistic.rows, statistic.covariance[fitted]
        self.added_covariance = covariance - rows.covariance[fitted]
        self.gaussian = build_likelihood(rows.delta_sigma[self.keep], covariance)

    def with_rows(self, data: DataSet, mean: FloatArray, rng: Noise) -> DataSet:
        """Return `data` with these profiles."""
        delta_sigma = with_noise(mean, self.statistic.covariance, rng)
        return replace(data, profiles=replace(self.statistic.rows, delta_sigma=delta_sigma))


# --------------------------------------------------------------------------------------------------
# Mean masses in bins, as weak lensing would infer them, and the likelihood of a table of them.

# Relative. One catalogue's greatest richness agrees this well, however a table has rounded it.
_SAME_RICHNESS = 1e-4


def _amplitude(universe: Universe) -> Arrays:
    if np.isnan(universe.a_s):
        raise InputError(
            "The lensing masses change with A_s, which another module's tables do not give. Set "
            "[clustercal] power = camb or surrogate, or remove the column slope_ln_a_s."
        )
    return {"a_s": np.array([universe.a_s])}


class LensingMassProbe(Statistic):
    """Predicts log10(M200m h / Msun), in the cosmology that the table of masses assumed."""

    title, measures = "lensing masses", "lensing"
    likelihood = "lensing.prediction:LensingMassLikelihood"
    figures = deferred("lensing.report:masses_plot")
    bin_masses = deferred("lensing.report:table_masses")
    citations = deferred("lensing.report:table_citations")

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options)
        self.table: lensing.LensingMasses = self.data.require("lensing_masses")
        self.a_s = context.per_cosmology(
            "lensing", _amplitude, lambda arrays: arrays["a_s"], tolerance=0.01, batched=True
        )

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return the mass in each row of the table.

        Notes
        -----
        Lensing that assumed Omega_m' and A_s' infers log10 <M> - s (Omega_m - Omega_m') -
        s_A ln(A_s / A_s'), where the table gives the slopes s and s_A (Costanzi et al. 2019).
        """
        table, mass = self.table, clusters.lensing_mass
        if mass is None:
            raise InputError("Lensing masses need a forward model of richness. Use richness_mass.")
        shift = table.slope * (point.cosmology.omega_m - table.omega_m)
        if table.a_s_slope is not None:
            ln_a_s = np.log(1e10 * self.a_s(point.cosmology))
            shift = shift + table.a_s_slope * (ln_a_s - table.ln_a_s)
        return np.log10(np.maximum(mass, 1.0)) - shift


@dataclass(frozen=True)
class LensingOptions:
    """The section [lensing_like]."""

    catalogue: str = option(
        "",
        "A word that the data vector's origin or config must hold, unless both it and the table "
        "record their catalogue's richest cluster",
    )


class LensingMassLikelihood(Likelihood):
    """A Gaussian in log10 of the mean masses of ``[clustercal] lensing_file``."""

    name = "lensing"
    Options = LensingOptions

    def __init__(self, statistic: LensingMassProbe, options: LensingOptions) -> None:
        super().__init__(statistic, options)
        table, richest = statistic.table, self.data.survey.richest
        # Richness means something else in each catalogue, and nothing in a fit would show it.
        if table.richest and richest:
            if abs(richest / table.richest - 1) > _SAME_RICHNESS:
                raise InputError(
                    "The table of lensing masses is for the catalogue whose richest cluster has "
                    f"{table.richest:g}, but the data vector's has {richest:g}. Set [clustercal] "
                    "lensing_file to a table for your own catalogue. If yours is a part of the "
                    "same one, remove the column catalogue_richest."
                )
        elif options.catalogue.lower() not in f"{self.data.origin}\n{self.data.config}".lower():
            raise InputError(
                f"The table of lensing masses is meant for the catalogue {options.catalogue}, "
                "which the data vector's origin and config do not name. Set [clustercal] "
                "lensing_file to a table for your own catalogue, and [lensing_like] catalogue to "
                "a word of its name or to nothing."
            )
        self.keep = np.ones(len(table.log10_mass), bool)
        self.needs = {"lensing_mass": len(table.log10_mass)}
        self.gaussian = build_likelihood(table.log10_mass, table.covariance)

    def with_rows(self, data: DataSet, mean: FloatArray, rng: Noise) -> DataSet:
        """Return `data` with these masses, which then take the place of a pipeline's table."""
        table = self.statistic.table
        masses = replace(table, log10_mass=with_noise(mean, table.covariance, rng))
        return replace(data, lensing_masses=masses)
