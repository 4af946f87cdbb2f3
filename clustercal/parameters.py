"""Every parameter of the model, declared once.

The guards, the mock and forecast configs, each ``module.yaml``, the labels of figures and the
manual's reference are all derived from these declarations.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby


@dataclass(frozen=True)
class Parameter:
    """A name in the values file.

    Attributes
    ----------
    default
        Its value where a config leaves it out. A pipeline must give one that is `required`.
    limits
        The range in which the model has a meaning.
    usual
        A usual right-hand side for the values file: a value, or minimum, start and maximum.
    """

    section: str
    name: str
    symbol: str
    meaning: str
    default: float
    limits: tuple[float, float]
    usual: str
    required: bool = False
    source: str = ""

    @cached_property
    def key(self) -> str:
        """The name in Python and on the command line, ``section.name``."""
        return f"{self.section}.{self.name}"

    @property
    def column(self) -> str:
        """The name in a chain and in a mock's truth, ``section--name``."""
        return f"{self.section}--{self.name}"


_ANY = (-math.inf, math.inf)
_BAXTER = "Baxter et al. (2016)"
COSMOLOGY_SECTION = "cosmological_parameters"

# Each row is: name, symbol, meaning, default, limits, usual.
_Row = tuple[str, str, str, float, tuple[float, float], str]
PARAMETERS: dict[str, Parameter] = {}


def _declare(
    section: str, *rows: _Row, required: bool = False, source: str = ""
) -> tuple[Parameter, ...]:
    declared = tuple(Parameter(section, *row, required, source) for row in rows)
    PARAMETERS.update({each.key: each for each in declared})
    return declared


# fmt: off
OMEGA_M, H0, OMEGA_B, N_S, A_S, SIGMA_8 = _declare(
    COSMOLOGY_SECTION,
    ("omega_m", "Ωₘ", "Matter density, neutrinos included", 0.3089, (0.01, 1), "0.3089"),
    ("h0", "h", "Hubble constant over 100 km/s/Mpc", 0.6774, (0.2, 1.5), "0.6774"),
    ("omega_b", "Ω(b)", "Baryon density", 0.0486, (0.001, 0.3), "0.0486"),
    ("n_s", "nₛ", "Spectral index", 0.9667, (0, 2), "0.9667"),
    ("a_s", "Aₛ", "Scalar amplitude at 0.05/Mpc; or give sigma_8",
     2.141e-9, (1e-11, 1e-7), "2.141e-9"),
    ("sigma_8", "σ₈", "Amplitude of all matter today; or give a_s", 0.816, (0.1, 3), "0.816"),
    required=True,
)
OPTIONAL_COSMOLOGY = MNU, W, WA, NNU, TAU, OMEGA_K, MASSIVE_NEUTRINOS = _declare(
    COSMOLOGY_SECTION,
    ("mnu", "neutrino mass", "Sum of the neutrinos' masses, in eV", 0.06, (0, 5), "0.06"),
    ("w", "w", "Dark energy's equation of state today", -1.0, _ANY, "-1.0"),
    ("wa", "wₐ", "Its slope with 1 - a", 0.0, _ANY, "0.0"),
    ("nnu", "N(eff)", "Effective number of neutrinos", 3.044, (1, 10), "3.044"),
    ("tau", "τ", "Optical depth, which has no effect here", 0.066, _ANY, "0.066"),
    ("omega_k", "Ωₖ", "Curvature, which must be 0", 0.0, (0, 0), "0.0"),
    ("num_massive_neutrinos", "massive neutrinos", "How many share mnu equally: 1, 2 or 3",
     1.0, (0, 3), "1"),
)
COSMOLOGY = tuple(PARAMETERS.values())

MASS_RICHNESS = LN_A, ALPHA, BETA, SIGMA = _declare(
    "mass_richness",
    ("ln_a", "ln A", "ln of the mean M200m / Msun at the data's pivot",
     33.15, (25, 40), "30.0  33.7  35.0"),
    ("alpha", "α", "Slope of ln M with ln(richness)", 1.0, _ANY, "-0.5  1.2  4.0"),
    ("beta", "β", "Slope of ln M with ln(1 + z)", 1.0, _ANY, "-20.0  2.0  20.0"),
    ("sigma", "σ(ln M)", "Scatter in ln M at fixed richness, apart from `boost_variance`",
     0.2, (0, 1.2), "0.05  0.25  0.5"),
    required=True, source=f"{_BAXTER}, Eq. 14",
)
MASS_SKEWNESS, BOOST_VARIANCE = _declare(
    "mass_richness",
    ("skewness", "skewness of ln M", "Skewness of ln M at fixed richness",
     0.0, (-1, 0.5), "-0.4"),
    ("boost_variance", "variance per boost",
     "Variance that projections add to ln M at fixed richness, per unit of the boost",
     0.0, (0, 3), "0.0  1.2  2.4"),
)
BLENDING = BLENDED, _, _ = _declare(
    "projection",
    ("f", "f", "Fraction of clusters that are blends of two halos", 0.0, (0, 1), "0.0  0.1  1.0"),
    ("q", "q", "The larger halo's share of a blend's richness", 0.75, (0.5, 1), "0.5  0.75  1.0"),
    ("g", "g", "How much of the smaller halo's mass counts", 0.5, (0, 1), "0.0  0.5  1.0"),
    source=f"{_BAXTER}, Eq. 20",
)
ASSEMBLY_BIAS = _declare(
    "assembly_bias",
    ("mean_delta", "⟨Δ⟩", "Mean of the member concentration Delta at fixed mass",
     0.0, (-0.5, 0.5), "0.011  0.032  0.053"),
    ("c1", "c₁", "Slope of bias with Delta", 0.0, _ANY, "0.95  2.45  3.95"),
    source=f"{_BAXTER}, Eqs. 23 and 27",
)
[B_SCALING] = _declare(
    "halo_bias",
    ("b_scaling", "b(M) scaling", "Fractional error of b(M)",
     0.0, (-1, math.inf), "-0.5  0.0  0.5"),
    source=f"{_BAXTER}, section 5.3.2",
)
SMALL_SCALE_ERROR, INFALL = _declare(
    "halo_bias",
    ("small_scale", "small-scale error",
     "Fractional error of the halos' correlation at 8 Mpc/h, which falls as 1 / r^2",
     0.0, (-1, 1), "-0.6  0.0  0.6"),
    ("infall", "non-linear infall",
     "Rise of the halos' pairwise infall per unit of their correlation; from N-body halos",
     0.365, (-2, 2), "-0.6  0.5  1.6"),
)
BIAS_RICHNESS = _declare(
    "bias_richness",
    ("a", "A(λ)", "Bias at the data's pivot", 3.5, (0, math.inf), "0.5  3.5  10.0"),
    ("alpha", "α(λ)", "Slope of ln b with ln(richness)", 0.6, _ANY, "-1.0  0.6  2.0"),
    ("beta", "β(λ)", "Slope of ln b with ln(1 + z)", 2.0, _ANY, "-10.0  2.0  15.0"),
    required=True, source=f"{_BAXTER}, Eq. 10",
)
RICHNESS_MASS = _declare(
    "richness_mass",
    ("ln_richness", "ln λ₀",
     "Mean of ln(richness) at 5e14 Msun/h and z = 0.45 (other observables: in pivot / 35)",
     4.26, (0, 10), "3.0  4.2  5.5"),
    ("mass_slope", "A(M)", "Its slope with ln M", 0.943, (0.1, 2.5), "0.4  0.75  1.3"),
    ("z_slope", "B(z)", "Its slope with ln(1 + z)", 0.207, _ANY, "-3.0  0.0  3.0"),
    ("scatter", "σ(ln λ)", "Intrinsic scatter in ln(richness) at fixed mass",
     0.15, (0, 1.5), "0.05  0.2  0.5"),
    required=True, source="To & Krause (2021)",
)
RICHNESS_SCATTER = _declare(
    "richness_mass",
    ("boost_variance", "richness variance per boost",
     "Variance that projections add to ln(richness) at fixed mass, per unit of the boost",
     0.0, (0, 2), "0.0  0.35  0.8"),
    ("scatter_z_slope", "scatter z slope", "Power of (1 + z) / 1.45 in the scatter",
     0.0, (-3, 3), "-2.0  0.0  2.0"),
    ("poisson", "Poisson share", "Factor on the Poisson variance, which is larger in poor halos",
     1.0, (0, 3), "0.0  0.5  2.0"),
    ("tail", "projected share",
     "Share of halos whose richness gains that of another in projection, per unit of the boost",
     0.0, (0, 1), "0.0  0.08  0.3"),
    ("missed", "missed galaxies",
     "Galaxies that the finder misses or subtracts in every halo, per unit of the boost",
     0.0, (-50, 100), "-20.0  12.0  44.0"),
)
_ONE_MINUS_B = ("one_minus_b", "1 − b", "The mass in the relation, over the true M500c",
                0.8, (0.05, 5), "0.25  0.7  2.0")
PLANCK_SZ = _declare(
    "planck_sz",
    _ONE_MINUS_B,
    ("log10_y_star", "log₁₀ Y(*)", "log10 of D_A^2 Y_500 at 6e14 Msun, in 1e-4 Mpc^2",
     -0.19, (-2, 2), "-0.29  -0.19  -0.09"),
    ("alpha", "α(Y)", "Power of mass in Y_500", 1.79, (1, 2.5), "1.3  1.79  2.3"),
    ("beta", "β(Y)", "Power of E(z) in Y_500", 0.66, _ANY, "-2.0  0.66  3.0"),
    ("scatter", "σ(ln Y)", "Intrinsic scatter in ln Y_500", 0.173, (0.05, 0.6), "0.06  0.173  0.3"),
    required=True, source="Planck Collaboration (2016, XXIV)",
)
SPT_SZ = _declare(
    "spt_sz",
    _ONE_MINUS_B,
    ("a", "A(SZ)", "zeta at 3e14 Msun/h and z = 0.6", 4.14, (0.1, 100), "4.14"),
    ("b", "B(SZ)", "Power of mass in zeta", 1.5, (0.5, 2.5), "0.8  1.5  2.4"),
    ("c", "C(SZ)", "Power of E(z) in zeta", 0.6, _ANY, "-2.0  0.6  3.0"),
    ("scatter", "σ(ln ζ)", "Intrinsic scatter in ln zeta", 0.2, (0.05, 0.6), "0.05  0.2  0.5"),
    required=True, source="Bocquet et al. (2019)",
)
[MASS_FUNCTION_SCALING] = _declare(
    "mass_function",
    ("scaling", "n(M) scaling", "Fractional error of the mass function",
     0.0, (-0.99, math.inf), "-0.3  0.0  0.3"),
)
SELECTION_BOOST = BOOST, DEPTH, BOOST_RICHNESS_SLOPE, BOOST_Z_SLOPE, DEPTH_Z_SLOPE = _declare(
    "selection_bias",
    ("boost", "boost", "Fraction that selection adds to the bias of long modes, at the pivot",
     0.0, (-1, 5), "-0.5  0.2  1.5"),
    ("depth", "depth", "Half-length of the finder's kernel, in comoving Mpc/h",
     180.0, (40, 600), "80.0  180.0  360.0"),
    ("richness_slope", "boost richness slope", "Power of richness in the boost",
     0.0, (-3, 3), "-1.5  0.0  1.5"),
    ("z_slope", "boost z slope", "Power of 1 + z in the boost", 0.0, (-10, 10), "-6.0  0.0  6.0"),
    ("depth_z_slope", "depth z slope", "Power of 1 + z in the depth", 0.0, (-3, 3), "0.0"),
)
SELECTION_TERMS = TIDAL, TIDAL_RICHNESS_SLOPE, WING_COUPLING = _declare(
    "selection_bias",
    ("tidal", "tidal", "Response to the tide along the line of sight, at the pivot; negative if "
     "the finder favours halos that are stretched along it", 0.0, (-3, 3), "-1.5  -0.4  0.7"),
    ("tidal_richness_slope", "tidal richness slope", "Power of richness in that response",
     0.0, (-3, 3), "-1.0  1.0  3.0"),
    ("coupling", "wing coupling",
     "Rise of the correlation per unit of the overdensity that selection adds; from N-body cones",
     2.7, (-10, 10), "2.7"),
)
LOCAL_TERMS = _declare(
    "selection_bias",
    ("centre_bias", "centre bias",
     "What wrong centres add to ln b of the clusters that are placed by spectra, per unit boost",
     0.0, (-2, 2), "-0.6  -0.1  0.4"),
    ("local_richness_slope", "local richness slope",
     "Slope with ln(richness) of what selection adds to ln b on all scales, per unit boost",
     0.0, (-3, 3), "-1.2  -0.2  0.8"),
    ("local_z_slope", "local z slope", "The same with ln(1 + z)", 0.0, (-10, 10), "-3.0  1.0  5.0"),
)
CENTRE_VELOCITY, UNCLUSTERED, FALSE_SHARE = _declare(
    "selection_bias",
    ("centre_velocity", "σᵥ(centre)",
     "rms velocity of the galaxies that are taken for centres, relative to their halos, in km/s",
     300.0, (0, 2000), "0.0  300.0  1000.0"),
    ("unclustered", "unclustered share",
     "Share of entries that do not cluster: false clusters, and photo-z outliers",
     0.0, (0, 0.9), "0.0  0.01  0.3"),
    ("false_share", "false share",
     "Share of those that are false. The rest are photo-z outliers, which are counted and do lens",
     1.0, (0, 1), "0.0  0.5  1.0"),
)
SELECTION_FACTOR = B0, B0_MASS_SLOPE, EXCESS, R0 = _declare(
    "selection_bias",
    ("b0", "b₀", "Factor on the bias of halos of 5e14 Msun/h",
     1.0, (0.01, math.inf), "0.7  1.2  2.0"),
    ("mass_slope", "b₀ mass slope", "Power of mass in that factor", 0.0, _ANY, "-0.5  0.0  0.5"),
    ("excess", "b₀ excess", "Amount added to b0 at zero separation", 0.0, _ANY, "0.0  0.2  1.0"),
    ("r0", "r₀", "Separation over which the excess falls by e, in comoving Mpc/h",
     30.0, (0.1, math.inf), "30.0"),
    source="To & Krause (2021); DES Year 6",
)
OCCUPATION = _declare(
    "occupation",
    ("log10_m1", "log₁₀ M₁", "log10 of the mass with one satellite, in Msun/h",
     12.4, (11, 15), "11.5  12.4  13.5"),
    ("log10_m1_over_min", "log₁₀ M₁/M(min)", "log10 of that over the least mass with a central",
     1.25, (0.1, 3), "1.0  1.25  1.477"),
    ("alpha", "α(sat)", "Power of mass in the number of satellites",
     0.72, (0.1, 2), "0.4  0.72  1.2"),
    ("z_slope", "ε", "Power of (1 + z) / 1.45 in that number", 0.0, _ANY, "-5.0  0.0  5.0"),
    ("scatter", "σ(intr)", "Gaussian scatter over that number, beside the Poisson scatter",
     0.2, (0, 0.75), "0.1  0.2  0.5"),
    required=True, source="Costanzi et al. (2019)",
)
MASS_FUNCTION_TILT = MASS_FUNCTION_SLOPE, MASS_FUNCTION_PIVOT = _declare(
    "mass_function",
    ("slope", "n(M) slope", "Change of `scaling` with log10 M", 0.0, (-1, 1), "-0.1  0.04  0.15"),
    ("log10_pivot", "n(M) pivot", "log10 of the mass at which `scaling` holds, in Msun/h",
     13.8124, (10, 16), "13.8124"),
    source="Costanzi et al. (2019)",
)
[BARYON_MASS] = _declare(
    "mass_function",
    ("log10_baryon_mass", "log₁₀ M(baryons)",
     "log10 of the mass, in Msun/h, of halos that have lost half their gas; 12 is as good as none",
     0.0, (0, 15.5), "12.0  13.0  14.4"),
    source="Mead et al. (2021)",
)
[INCOMPLETENESS] = _declare(
    "selection_bias",
    ("incompleteness", "incompleteness",
     "Share of halos of 2e14 Msun/h that the finder merges into others, per unit of the boost",
     0.0, (-1, 2), "-0.5  0.25  1.1"),
)
LENSING = CONCENTRATION, CONCENTRATION_SLOPE, MISCENTRED, OFFSET, MULTIPLICATIVE_BIAS = _declare(
    "lensing",
    ("concentration", "c / c(Duffy)", "Concentration over that of Duffy et al. (2008)",
     1.0, (0.1, 5), "0.3  1.0  2.5"),
    ("concentration_slope", "c slope", "Power of M / 2e14 Msun/h in that factor",
     0.0, (-1, 1), "-0.6  0.0  0.6"),
    ("f_mis", "f(mis)", "Fraction of clusters with a wrong centre", 0.0, (0, 1), "0.0  0.25  0.7"),
    ("tau_mis", "τ(mis)", "Scale of their offsets, over (richness / 100)^0.2 Mpc/h",
     0.17, (0, 2), "0.0  0.17  0.4"),
    ("m", "m", "Multiplicative error of the profiles, from shear and photo-z",
     0.0, (-0.5, 0.5), "-0.12  0.0  0.12"),
    source="McClintock et al. (2019)",
)
LENSING_TRANSITION = _declare(
    "lensing",
    ("transition", "r(sel)", "Radius within which the selection boost fades, in comoving Mpc/h",
     1.5, (0, 20), "0.1  1.5  5.0"),
    ("transition_slope", "n(sel)", "Power of radius with which it fades",
     2.0, (1, 6), "1.0  2.0  4.0"),
    ("two_halo_tilt", "two-halo tilt", "Power of 10 Mpc/h over r in the boost outside that",
     0.0, (-1, 2), "-0.4  0.8  2.0"),
)
OWN_BOOST = _declare(
    "lensing",
    ("own_boost", "one-halo share",
     "Selection's boost of the halo's own profile, over its boost on large scales, at the pivot",
     0.0, (-1, 2), "0.0  0.55  1.1"),
    ("own_boost_richness_slope", "one-halo richness slope", "Its slope with ln(richness)",
     0.0, (-3, 3), "-0.75  0.15  1.05"),
    ("own_boost_z_slope", "one-halo z slope", "Its slope with ln(1 + z)",
     0.0, (-6, 6), "-1.0  0.6  2.2"),
)
[PHOTOZ_SCALE] = _declare(
    "photoz",
    ("scatter_scale", "photo-z scale", "Factor on every photo-z error",
     1.0, (0, 10), "0.5  1.0  2.0"),
)
GALAXIES = _declare(
    "galaxies",
    ("dispersion", "σᵥ(gal)", "Random velocity of a galaxy along the line of sight, in km/s",
     300.0, (0, 2000), "0.0  300.0  900.0"),
    ("correlation", "r(cg)", "Correlation coefficient of clusters and galaxies on large scales",
     1.0, (0, 2), "0.9  1.0  1.1"),
    ("small_scale", "small-scale error (gg)", "As [halo_bias] small_scale, for two galaxies",
     0.0, (-2, 2), "-0.9  0.0  0.9"),
    ("cross_small_scale", "small-scale error (cg)",
     "The same for a cluster and a galaxy, beyond the mean of those two errors",
     0.0, (-2, 2), "-0.6  0.0  0.6"),
    ("magnification", "C(gal)", "The galaxies' contrast per unit of lensing convergence, 5 s - 2",
     0.0, (-10, 20), "-4.0  0.5  6.0"),
    ("cluster_magnification", "C(cl)", "That of the clusters, in data that have galaxies",
     -2.0, (-10, 20), "-2.0"),
    ("scatter_scale", "photo-z scale (gal)", "Factor on the galaxies' photo-z errors, if any",
     1.0, (0, 10), "0.4  1.0  2.5"),
)
DISPERSION, CROSS_CORRELATION, GALAXY_SMALL_SCALE, CROSS_SMALL_SCALE = GALAXIES[:4]
GALAXY_MAGNIFICATION, CLUSTER_MAGNIFICATION, GALAXY_PHOTOZ_SCALE = GALAXIES[4:]
# The mean and width of Gaussian priors, for `init` to write. docs/model.md gives the reasons.
GALAXY_PRIORS = {
    CROSS_CORRELATION: (1.0, 0.02),
    GALAXY_SMALL_SCALE: (0.0, 0.3),
    CROSS_SMALL_SCALE: (0.0, 0.15),
    GALAXY_MAGNIFICATION: (0.5, 1.5),
}
[PHOTOZ_PULL] = _declare(
    "photoz",
    ("pull", "photo-z pull",
     "Shift of a photo-z towards the matter in the finder's kernel, over its first moment",
     0.0, (-1, 2), "-0.4  0.15  0.7"),
)
[SKEWNESS] = _declare(
    "cells",
    ("skewness", "S₃", "Reduced skewness of a cell's density; 3 is log-normal",
     2.5, (0, 6), "0.5  2.5  4.0"),
    required=True,
)
# fmt: on


# The boost and the tidal response at the pivot, each followed by its slopes.
BOOST_LAW, TIDAL_LAW = (BOOST, BOOST_RICHNESS_SLOPE, BOOST_Z_SLOPE), (TIDAL, TIDAL_RICHNESS_SLOPE)
# Effects of counting galaxies, which vanish at zero: the boost, tides, blends and assembly bias.
OPTICAL_TERMS = (BOOST, TIDAL, EXCESS, BLENDED, ASSEMBLY_BIAS[1])


def free_bias(sample_name: str) -> Parameter:
    """Return the parameter that is the bias of one sample, such as ``z1_r2``."""
    meaning = "Free bias of slice I and richness bin J, from 1; b_zI_rJ_sK if samples are split"
    name = f"b_{sample_name}"
    return Parameter("cluster_bias", name, name, meaning, 3.0, _ANY, "0.2  3.0  10.0", True)


def galaxy_bias(slice_name: str) -> Parameter:
    """Return the parameter that is the galaxies' bias in one slice, such as ``z1``."""
    name, meaning = f"b_{slice_name}", "Bias of the galaxies in slice I, from 1"
    symbol = f"b(gal, {slice_name})"
    return Parameter("galaxies", name, symbol, meaning, 1.8, _ANY, "0.3  1.8  6.0", True)


def source_bin(number: int | str) -> tuple[Parameter, Parameter]:
    """Return the shear bias and the redshift shift of one bin of sources, counted from 1."""
    rows = (
        ("m", "m", "Shear bias of source bin I, from 1, beyond the measurement's [shear] m"),
        ("dz", "Δz", "True redshifts of source bin I, less those that the measurement took"),
    )
    bias, shift = (
        Parameter("lensing", f"{name}_{number}", f"{symbol}({number})", meaning, 0, (-1, 1), "0.0")
        for name, symbol, meaning in rows
    )
    return bias, shift


def values_lines(parameters: Iterable[Parameter]) -> str:
    """Return the text that adds these parameters to a values file."""
    return "\n".join(
        f"[{section}]\n" + "".join(f"{each.name} = {each.usual}\n" for each in group)
        for section, group in groupby(parameters, lambda each: each.section)
    )
