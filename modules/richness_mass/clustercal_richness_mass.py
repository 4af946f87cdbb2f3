"""CosmoSIS module: counts, mean masses and biases from a forward model of richness."""

from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from cosmosis import DataBlock

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.errors import InputError
from clustercal.halos.mass_function import MASS_FUNCTIONS
from clustercal.halos.table import HaloTable, halo_counts, halo_table, table_at
from clustercal.host.bias_stage import BiasStage, halo_bias_model
from clustercal.host.parameters import Parameter, read_parameters
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup
from clustercal.host.universe import SECTION, per_cosmology, wtheta_tolerance
from clustercal.selection.binning import (
    make_bins,
    mass_weights,
    masses_for,
    predict_bins,
    require_filled,
    sample_bins,
)
from clustercal.selection.boost import scale_dependent_boost, selection_boost
from clustercal.selection.mass_richness import PIVOT_RICHNESS, PIVOT_Z
from clustercal.selection.richness import RichnessModel, log_richness

RELATION = [
    Parameter("richness_mass", "ln_richness", "3.0  4.2  5.5", 0.0, 10.0),
    Parameter("richness_mass", "mass_slope", "0.4  0.75  1.3", 0.1, 2.0),
    Parameter("richness_mass", "z_slope", "-3.0  0.0  3.0"),
    Parameter("richness_mass", "scatter", "0.05  0.2  0.5", 0.0, 1.5),
]
# Each with the value that it takes when the values file leaves it out.
OPTIONAL = {
    Parameter("selection_bias", "b0", "0.7  1.2  2.0", low=0.01): 1.0,
    Parameter("selection_bias", "mass_slope", "-0.5  0.0  0.5"): 0.0,
    Parameter("selection_bias", "excess", "0.0  0.2  1.0"): 0.0,
    Parameter("selection_bias", "r0", "30.0", low=0.1): 30.0,
    Parameter("halo_bias", "b_scaling", "-0.5  0.0  0.5", low=-1.0): 0.0,
    Parameter("mass_function", "scaling", "-0.3  0.0  0.3", low=-0.99): 0.0,
}
S_8_PARAMETERS = [Parameter(SECTION, "sigma_8", "0.816"), Parameter(SECTION, "omega_m", "0.3089")]


class RichnessMass(BiasStage):
    """Sums the halos that the richness model puts in each sample, and in each lensing bin."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        samples, options = self.data.samples, setup.options
        if self.data.survey.split or any(each.split_index is not None for each in samples):
            raise InputError(
                f"The samples are split by a column, of which [{options.section}] knows nothing. "
                "Measure again without the split, or use the mass_richness module."
            )
        require_filled(self.modelled)
        self.is_given = [(each.section, each.name) in setup.limits for each in OPTIONAL]
        self.given = list(compress(OPTIONAL, self.is_given))
        self.parameters += RELATION + self.given
        self.by_scale = ("selection_bias", "excess") in setup.limits
        if ("selection_bias", "r0") in setup.limits and not self.by_scale:
            raise InputError(
                "[selection_bias] r0 does nothing without excess. Add that, or remove r0."
            )
        self.has_sigma_8 = (SECTION, "sigma_8") in setup.limits
        self.multiplicity = MASS_FUNCTIONS[
            options.choice("mass_function", MASS_FUNCTIONS, "tinker08")
        ]
        unbiased_at = options.choice("photoz_unbiased_at", ("observed", "true_z"), "observed")
        self.bins = [sample_bins(samples, unbiased_at == "observed")]
        if name := setup.shared.text("lensing_file", ""):
            from clustercal.inference.tables import read_lensing  # slow to import

            lensing = read_lensing(Path(name))
            self.bins.append(make_bins(lensing.z_ranges, lensing.richness_ranges))

        # One table holds the nodes of each set of bins, and then the pivot.
        self.z = np.concatenate([*(bins.rule.z for bins in self.bins), [PIVOT_Z]])
        ends = np.cumsum([len(bins.rule.z) for bins in self.bins]).tolist()
        self.nodes = list(map(slice, [0, *ends], ends))
        self.ln_mass = masses_for(self.bins)
        self.tables = self._tabulate(setup)

    def _tabulate(self, setup: Setup) -> Any:
        model, samples = halo_bias_model(setup), self.data.samples
        mean_z = np.array([each.mean_z for each in samples])

        def compute(universe: Universe) -> tuple[FloatArray, ...]:
            table = halo_table(universe, self.z, self.ln_mass)
            return (
                table.sigma,
                table.slope,
                np.append(table.volume, [table.mean_density, table.h0]),
                model(universe, self.ln_mass, self.z[:, np.newaxis]),
                universe.distance(mean_z) * universe.h0,
            )

        def finish(arrays: tuple[FloatArray, ...]) -> tuple[Any, ...]:
            sigma, slope, background, bias, distance = arrays
            table = HaloTable(
                self.z, self.ln_mass, sigma, slope, background[:-2], *background[-2:].tolist()
            )
            return table, halo_counts(table, self.multiplicity), bias, distance

        # Counts go as about the fourth power of sigma, and are known to their shot noise at best.
        for_counts = 0.05 / np.sqrt(max(each.count for each in samples))
        for_w = wtheta_tolerance(self.data)
        tolerance = [for_counts / 4, for_counts, for_counts, for_w / 2, for_w]
        return per_cosmology(self, setup, compute, finish, z_max=self.z.max(), tolerance=tolerance)

    def model_bias(self, block: DataBlock) -> FloatArray:
        """Write the counts and the masses, and return the biases."""
        table, halos, bias, distance = self.tables(block)
        richness = log_richness(table, RichnessModel(*read_parameters(block, RELATION)))
        values = iter(read_parameters(block, self.given))
        b0, mass_slope, excess, r0, b_scaling, scaling = (
            next(values) if given else default
            for given, default in zip(self.is_given, OPTIONAL.values(), strict=True)
        )
        bias = bias * selection_boost(table, b0, mass_slope)
        samples, *lensing = (
            predict_bins(bins, table, richness.at(nodes), halos[nodes], bias[..., nodes, :])
            for bins, nodes in zip(self.bins, self.nodes, strict=True)
        )
        block.put_double_array_1d("cluster_counts", "density", (1 + scaling) * samples.counts)
        block.put_double_array_1d("cluster_mass", "mean", samples.mass)
        for each in lensing:
            block.put_double_array_1d("cluster_mass", "lensing", each.mass * table.h0)

        pivot = slice(-1, None)
        weight = mass_weights(richness.at(pivot), halos[pivot], np.array([PIVOT_RICHNESS]))
        block.put_double(
            "cluster_mass", "ln_a", np.log(weight @ np.exp(self.ln_mass))[..., 0, 0][()]
        )
        if self.has_sigma_8 and not block.has_value(SECTION, "s_8"):
            sigma_8, omega_m = read_parameters(block, S_8_PARAMETERS)
            block.put_double(SECTION, "s_8", sigma_8 * (omega_m / 0.3) ** 0.5)
        if self.by_scale:
            rows = self.data.require("wtheta")
            sample = np.concatenate([rows.first, rows.second])
            separation = np.tile((rows.theta_min + rows.theta_max) / 2, 2) * distance[sample]
            boost = scale_dependent_boost(separation, b0, excess, r0)
            block.put_double_array_1d(
                "cluster_bias", "row_factors", np.where(self.is_free[sample], 1.0, boost)
            )
        return (1 + b_scaling) * samples.bias[..., ~self.is_free]

    def mean_mass(
        self, block: DataBlock, richness: FloatArray, z: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return ln <M200m / Msun> and the standard deviation of ln M, each as [z, richness]."""
        table = table_at(self.tables(block)[0], np.asarray(z, dtype=float))
        weight = mass_weights(
            log_richness(table, RichnessModel(*read_parameters(block, RELATION))),
            halo_counts(table, self.multiplicity),
            np.asarray(richness, dtype=float),
        )
        offset = table.ln_mass - (weight @ table.ln_mass)[..., np.newaxis]
        return np.log(weight @ np.exp(table.ln_mass)), np.sqrt(np.vecdot(weight, offset**2))


setup, execute = module_functions(RichnessMass)
