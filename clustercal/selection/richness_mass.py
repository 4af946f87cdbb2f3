"""The forward model: halos from the mass function, each with a richness drawn at fixed mass."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from clustercal import parameters as params
from clustercal.arrays import Arrays, FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.errors import InputError, choose
from clustercal.halos import mass_function as hmf
from clustercal.halos.bias import HaloBiasModel
from clustercal.halos.mass_function import Expansion, HaloTable, halo_counts, halo_table
from clustercal.parts import Context, Point, option, with_axes
from clustercal.plugins import digests, resolve
from clustercal.selection import binning, population
from clustercal.selection import richness as observables
from clustercal.selection.boost import purity, scale_dependent_boost, selection_boost
from clustercal.selection.occupation import Kernel
from clustercal.selection.population import Clusters, MassesAt, OfHalos, StackHalos
from clustercal.selection.richness import RICHNESS_MODELS, Observable, RichnessModel
from clustercal.selection.signal_to_noise import signal_to_noise_model
from clustercal.statistics.lensing import Profiles

# The share of a halo's mass that is gas, before feedback: Omega_b / Omega_m less 3% in stars.
GAS_FRACTION = 0.13
# Whether a photo-z error has zero mean at fixed observed redshift.
UNBIASED_AT = {"observed": True, "true_z": False}


@dataclass(frozen=True)
class ForwardOptions(population.HaloOptions):
    """The options of the forward model."""

    mass_function: str = option("tinker08", "n(M200m): tinker08, tinker10 or my.py:function")
    richness_model: str = option(
        "lognormal",
        f"P(richness | M): {', '.join(RICHNESS_MODELS)} or my.py:function. Data with [selection] "
        "noise bring their own",
    )
    kernel_file: str = option("", "With occupation: a table of a projection kernel")
    photoz_unbiased_at: str = option(
        "observed", "Where the photo-z error has zero mean: at fixed observed redshift, or true_z"
    )


@dataclass(frozen=True, eq=False)
class Halos:
    """The halos on a table's nodes, indexed [z, mass]. `number` is per steradian and unit z."""

    table: HaloTable
    number: FloatArray
    bias: FloatArray


def halo_arrays(
    universe: Universe, z: FloatArray, ln_mass: FloatArray, halo_bias: HaloBiasModel
) -> Arrays:
    """Return all that `Halos` needs of a universe, in a form that the surrogate can learn.

    The background is dV / dz at each redshift, followed by the mean density and h.
    """
    table = halo_table(universe, z, ln_mass)
    return {
        "sigma": table.sigma,
        "slope": table.slope,
        "background": np.append(table.volume, [table.mean_density, table.h0]),
        "bias": halo_bias(universe, ln_mass, z[:, np.newaxis]),
    }


def halos_from(
    arrays: Arrays, z: FloatArray, ln_mass: FloatArray, multiplicity: hmf.Multiplicity
) -> Halos:
    """Return the halos, given `halo_arrays` on the same nodes."""
    volume, density_and_h0 = arrays["background"][..., :-2], arrays["background"][..., -2:]
    is_batch = density_and_h0.ndim > 1
    density, h0 = np.hsplit(density_and_h0, 2) if is_batch else density_and_h0.tolist()
    ratio, rows = arrays.get("ratio"), arrays.get("expansion")
    expansion = None if rows is None else Expansion(*np.moveaxis(rows, -2, 0))
    sigma, slope = arrays["sigma"], arrays["slope"]
    share = arrays.get("m500c")
    table = HaloTable(z, ln_mass, sigma, slope, volume, density, h0, ratio, expansion, share)
    return Halos(table, halo_counts(table, multiplicity), arrays["bias"])


def mass_function_factor(table: HaloTable, point: Point) -> FloatArray:
    """Return the factor on the mass function, indexed [..., 1, mass].

    Notes
    -----
    Costanzi et al. (2019) have q + s log10(M / M*). Here q is 1 + scaling, and s is the slope.
    A finder also loses the share incompleteness boost (M / 2e14 Msun/h)^-0.3 of the halos, which
    it merges into richer ones along the line of sight.
    """
    slope, log10_pivot = point.each(params.MASS_FUNCTION_TILT)
    log10_mass = (table.ln_mass + np.log(table.h0)) / np.log(10)
    factor = 1 + point.get(params.MASS_FUNCTION_SCALING) + slope * (log10_mass - log10_pivot)
    if point.has(params.INCOMPLETENESS):
        lost_at_pivot = point.get(params.INCOMPLETENESS) * point.get(params.BOOST)
        factor = factor * (1 - lost_at_pivot * (10**log10_mass / 2e14) ** -0.3)
    return np.maximum(factor, 0)[..., np.newaxis, :]


def mass_with_baryons(table: HaloTable, point: Point) -> FloatArray:
    """Return the mass in Msun that each node's halos have after feedback: [..., 1, mass].

    Notes
    -----
    Mead et al. (2021): a halo of gravity-only mass M keeps the share M^2 / (M^2 + M_b^2) of its
    gas. It keeps its number density and its bias, so the mass function shifts to lower masses, and
    the lensing profile is that of the lower mass.
    """
    mass = np.exp(table.ln_mass)
    lost = GAS_FRACTION / (1 + (mass * table.h0 / 10 ** point.get(params.BARYON_MASS)) ** 2)
    return (mass * (1 - lost))[..., np.newaxis, :]


def density_at(halos: Halos, observable: Observable, richness: FloatArray) -> FloatArray:
    """Return the clusters per comoving Mpc^3 and ln(richness), indexed [z, richness]."""
    per_volume = halos.number / halos.table.volume[:, np.newaxis]
    return np.vecdot(np.exp(observable.log_density(np.log(richness))), per_volume[:, np.newaxis])


def _as_lensed(bins: binning.HaloBins, profiles: Profiles) -> binning.HaloBins:
    """Return the stacks' bins, with the halos at each redshift counted as in the profiles."""
    z, stacks = bins.rule.z, profiles.stacks
    low, high = np.transpose([each.z_range for each in stacks])
    holder = np.maximum(low - z[:, np.newaxis], z[:, np.newaxis] - high).argmin(axis=1)
    weight = profiles.weight(z, np.array([each.source_z for each in stacks])[holder])
    return replace(bins, rule=replace(bins.rule, weight=bins.rule.weight * weight))


class RichnessMass(population.HaloPopulation):
    """Sums the halos that a richness model puts in each sample, and in each lensing bin.

    `kernel` projects the richness of a halo occupation that has no kernel of its own.
    """

    Options = ForwardOptions
    _of_halos = (params.MASS_FUNCTION_SCALING, *params.MASS_FUNCTION_TILT, params.BARYON_MASS)
    _of_catalogue = (params.INCOMPLETENESS, params.UNCLUSTERED, params.FALSE_SHARE)
    shared = (*params.SELECTION_FACTOR, params.B_SCALING, *_of_halos, *_of_catalogue)
    _of_richness = (*params.RICHNESS_MASS, *params.RICHNESS_SCATTER, *params.OCCUPATION)
    parameters = (*_of_richness, *params.PLANCK_SZ, *params.SPT_SZ, *shared)

    def __init__(
        self,
        context: Context,
        options: Any = None,
        halo_bias: HaloBiasModel | None = None,
        kernel: Kernel | None = None,
    ) -> None:
        super().__init__(context, options, halo_bias)
        samples, options, proxy = self.data.samples, self.options, self.data.proxy
        survey, ranges = self.data.survey, context.ranges
        if survey.split or any(each.split_index is not None for each in samples):
            raise InputError(
                "The samples are split by a column, of which richness_mass knows nothing. "
                "Measure again without the split, or use the mass_richness module."
            )
        if params.R0.key in ranges and params.EXCESS.key not in ranges:
            raise InputError(
                "[selection_bias] r0 does nothing without excess. Add that, or remove r0."
            )
        if params.BOOST.key in ranges and any(x.key in ranges for x in params.SELECTION_FACTOR):
            raise InputError(
                "[selection_bias] boost describes the same effect as b0, mass_slope, excess and "
                "r0, so together they would count it twice. Keep boost, or those."
            )
        binning.require_filled([] if survey.has_selection else self.modelled, proxy)
        if str(options.mass_function).lower() == "jenkins01":
            raise InputError(
                "mass_function = jenkins01 counts friends-of-friends masses, but the halo bias, "
                "the profiles and the results are for M200m. Use tinker08 or tinker10."
            )
        built_in = {name: hmf.MassFunction(each) for name, each in hmf.MASS_FUNCTIONS.items()}
        model = resolve(built_in, options.mass_function, "mass_function", hmf.own_mass_function)
        self.multiplicity, ratio = model
        self.richness = self._richness_model(kernel)
        self.parameters = (*self.richness.parameters, *self.free, *self.shared)
        if params.INCOMPLETENESS.key in ranges and params.BOOST not in self.parameters:
            self.parameters = (*self.parameters, params.BOOST)
        calibrated = choose(UNBIASED_AT, options.photoz_unbiased_at, "photoz_unbiased_at")
        is_steep = bool(survey.limit or survey.noise)
        self.bins = {"samples": binning.sample_bins(samples, survey, calibrated, is_steep)}
        if self.data.unbinned:
            self.abundance = binning.Abundance(self.data, calibrated)
            self.bins["unbinned"] = self.abundance.bins
        selected_bins = partial(binning.make_bins, completeness=survey.found, is_steep=is_steep)
        if lensing := self.data.lensing_masses:
            self.bins["masses"] = selected_bins(lensing.z_ranges, lensing.richness_ranges)
        if profiles := self.data.profiles:
            limits = np.array([[each.z_range, each.richness_range] for each in profiles.stacks])
            self.bins["stacks"] = _as_lensed(selected_bins(limits[:, 0], limits[:, 1]), profiles)

        # One table holds the nodes of each set of bins, and then the pivot.
        every = list(self.bins.values())
        z = np.concatenate([*(bins.rule.z for bins in every), [proxy.pivot_z]])
        ends = np.cumsum([len(bins.rule.z) for bins in every]).tolist()
        self.nodes = dict(zip(self.bins, map(slice, [0, *ends], ends), strict=True))
        ln_poorest = min(bins.ln_edges[0] for bins in every)
        ln_mass = binning.masses_for(ln_poorest, proxy, self.richness.has_poisson_scatter)
        mean_z = np.array([each.mean_z for each in samples])

        def compute(universe: Universe) -> Arrays:
            arrays = halo_arrays(universe, z, ln_mass, self.halo_bias)
            arrays["distance"] = universe.distance(mean_z) * universe.h0
            if ratio:
                arrays["ratio"] = ratio(universe, ln_mass, z[:, np.newaxis])
            if self.richness.uses_expansion:
                arrays["expansion"] = np.array(Expansion.of(universe, z))
            if survey.noise:
                arrays["m500c"] = hmf.matched_m500c(universe, z, ln_mass)
            return arrays

        # Counts go as about the fourth power of sigma, and are known to their shot noise at best.
        # CAMB's own sigma is good to no better than 5e-4, so nothing is gained below that.
        for_counts = max(0.05 / np.sqrt(max(each.count for each in samples)), 2e-3)
        self.tables = context.per_cosmology(
            "richness_mass",
            compute,
            lambda arrays: (halos_from(arrays, z, ln_mass, self.multiplicity), arrays["distance"]),
            z_max=z.max(),
            tolerance={"sigma": for_counts / 4, "slope": for_counts, "background": for_counts}
            | {"ratio": for_counts / 2, "expansion": for_counts / 4, "m500c": for_counts / 2}
            | {"bias": context.tolerance / 2, "distance": context.tolerance},
            batched=True,
            sources=digests(options.mass_function, options.halo_bias),
        )

    def _richness_model(self, kernel: Kernel | None) -> RichnessModel:
        """Return that of the options, suited to the data's observable."""
        name, proxy = self.options.richness_model, self.data.proxy
        if noise := self.data.survey.noise:
            if kernel or name != ForwardOptions.richness_model:
                raise InputError(
                    f"These data were measured with [selection] relation = {noise.relation}, which "
                    "models their observable. Remove richness_model and any kernel_file."
                )
            return signal_to_noise_model(noise)
        observed = np.concatenate([each.nodes.richness for each in self.data.samples])
        own = partial(observables.own_richness_model, observed=observed)
        model: RichnessModel = resolve(RICHNESS_MODELS, name, "richness_model", own)
        if model.has_poisson_scatter and not proxy.counts_galaxies:
            if model is not RICHNESS_MODELS["lognormal"]:
                raise InputError(
                    f"richness_model = {name} counts galaxies, and these data's {proxy.name} does "
                    "not. Use lognormal."
                )
            least = binning.LEAST_SCATTER
            if self.context.range_of(params.RICHNESS_MASS[-1])[0] < least:
                raise InputError(
                    f"With no Poisson term, [richness_mass] scatter must be {least} or more. "
                    "`clustercal init DIR --data FILE` writes values files that suit a data vector."
                )
            model = model._replace(distribution=partial(model.distribution, proxy=proxy))
        if kernel:
            if model is not RICHNESS_MODELS["occupation"]:
                raise InputError("kernel_file needs richness_model = occupation. Set that too.")
            model = model._replace(distribution=partial(model.distribution, kernel=kernel))
        return model

    def modelled_clusters(self, point: Point) -> Clusters:
        """Return the samples' counts, masses and biases.

        Notes
        -----
        Each is from `HaloBins.means`, over the mass function times `mass_function_factor`. The
        bias is the mean of (1 + b_scaling) b(M, z) times the selection's factor b0(M).
        """
        halos, distance = self.tables(point.cosmology)
        table, mass = halos.table, mass_with_baryons(halos.table, point)
        number = halos.number * mass_function_factor(table, point)
        richness = self.richness.distribution(table, *point.each(self.richness.parameters))
        selection = selection_boost(table, point.get(params.B0), point.get(params.B0_MASS_SLOPE))

        def means(name: str, *quantities: FloatArray) -> list[FloatArray]:
            nodes = self.nodes[name]
            return self.bins[name].means(richness.at(nodes), number[..., nodes, :], *quantities)

        scaling, pivot = 1 + point.get(params.B_SCALING), slice(-1, None)
        selected = selection * halos.bias[..., self.nodes["samples"], :]
        density, mean_mass, bias = means("samples", mass, selected)
        at_pivot = np.array([self.data.proxy.pivot])
        weight = binning.mass_weights(richness.at(pivot), number[..., pivot, :], at_pivot)
        found = Clusters(
            bias=scaling * bias[..., ~self.is_free],
            density=density / purity(point),
            mass=mean_mass,
            ln_a=np.log(np.vecdot(weight[..., 0, :], mass))[..., 0][()],
            row_factors=self._row_factors(point, distance) if point.has(params.EXCESS) else None,
        )
        if nodes := self.nodes.get("unbinned"):
            [real] = with_axes(purity(point))
            found.abundance = self.abundance(richness.at(nodes), number[..., nodes, :] / real)
        if "masses" in self.bins:
            found.lensing_mass = means("masses", mass)[1] * table.h0
        if "stacks" in self.bins:
            stacked = selection * halos.bias[..., self.nodes["stacks"], :]
            _, mean_mass, root_mass, bias = means("stacks", mass, np.sqrt(mass), stacked)
            found.stacks = StackHalos.of(mean_mass, root_mass, scaling * bias)
        return found

    def mean(self, point: Point, function: OfHalos) -> FloatArray:
        """Return the mean over the halos that `modelled_clusters` counts in each sample."""
        halos, nodes = self.tables(point.cosmology)[0], self.nodes["samples"]
        table = halos.table
        number = (halos.number * mass_function_factor(table, point))[nodes]
        richness = self.richness.distribution(table, *point.each(self.richness.parameters))
        mass, z = np.broadcast_arrays(mass_with_baryons(table, point), table.z[nodes, np.newaxis])
        values = function(mass.ravel(), z.ravel()).reshape(-1, *mass.shape)
        _, *means = self.bins["samples"].means(richness.at(nodes), number, *values)
        return np.array(means)[:, ~self.is_free]

    def _row_factors(self, point: Point, distance: FloatArray) -> FloatArray:
        """Return `Clusters.row_factors`, given each sample's comoving distance in Mpc/h."""
        rows = self.data.require("wtheta")
        sample = np.concatenate([rows.first, rows.second])
        separation = np.tile((rows.theta_min + rows.theta_max) / 2, 2) * distance[..., sample]
        b0, _, excess, r0 = point.each(params.SELECTION_FACTOR)
        factor = scale_dependent_boost(separation, b0, excess, r0)
        return np.where(self.is_free[sample], 1.0, factor)

    def masses(self, point: Point, richness: FloatArray, z: FloatArray) -> MassesAt:
        """Return the masses of clusters on a grid of richness and redshift."""
        table = hmf.table_at(self.tables(point.cosmology)[0].table, z)
        observable = self.richness.distribution(table, *point.each(self.richness.parameters))
        number = halo_counts(table, self.multiplicity) * mass_function_factor(table, point)
        weight = binning.mass_weights(observable, number, richness)
        offset = table.ln_mass - (weight @ table.ln_mass)[..., np.newaxis]
        mean = np.vecdot(weight, mass_with_baryons(table, point)[..., np.newaxis, :])
        return MassesAt(np.log(mean), np.sqrt(np.vecdot(weight, offset**2)))
