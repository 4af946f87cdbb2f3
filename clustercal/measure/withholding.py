"""What a blind data set may hold. A field that is not listed here cannot be blinded."""

from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from clustercal.arrays import FloatArray, IntArray
from clustercal.data import Correlations, DataSet, Sample, Survey
from clustercal.data.samples import Galaxies
from clustercal.errors import InputError
from clustercal.statistics.lensing import Profiles, Stack
from clustercal.statistics.xi_rp_pi import LineOfSight, SeparationRows

# For each record, the fields that say nothing of the shift, and those that blinding replaces.
# Add a field to the first only if it depends on neither the clustering, the masses nor the counts.
# `RedshiftErrors` describes only redshifts, so it is not listed, and may gain any such field.
FIELDS: dict[type, tuple[str, str]] = {
    DataSet: (
        "config proxy",
        "samples wtheta cross_slices cross_covariance line_of_sight profiles survey shot_noise "
        "origin truth cells lensing_masses blind blind_tag galaxies galaxy_wtheta",
    ),
    Sample: (
        "slice_index richness_index z_range richness_range nodes window split_index split_range "
        "mean_weight",
        "count",
    ),
    Galaxies: (
        "slice_index count mean_z window area overlap mean_weight edge_from_catalogue",
        "noise",
    ),
    Survey: (
        "split patches notes trends richest edge_from_clusters completeness richness_step z_step "
        "columns incomplete",
        "area area_error slice_areas area_curve dropped abundances delta sz_delta maps",
    ),
    Correlations: (
        "first second angle_bin theta_min theta_max covariance_method patches rough",
        "w pairs covariance random_share influence",
    ),
    LineOfSight: ("uneven_depth", "rows redshifts jackknife_error realisations"),
    SeparationRows: (
        "first second r_min r_max pi_min pi_max",
        "xi pairs random_share shot_variance",
    ),
    Profiles: ("stack r_min r_max covariance omega_m h0 comoving stacks notes", "delta_sigma"),
    Stack: ("z_range richness_range nodes source_z calibration boost", ""),
}
_NOISE_STEP = 0.02


def check_blindable(record: Any) -> None:
    """Refuse a record that holds anything of which blinding does not know."""
    known = " ".join(FIELDS[type(record)]).split()
    for field in fields(record):
        value = getattr(record, field.name)
        if field.name not in known and (field.default is MISSING or value is not field.default):
            raise InputError(
                f"{type(record).__name__}.{field.name} cannot be blinded, and might give the shift "
                "away. Measure without it, or without [blinding]."
            )
        for part in value if isinstance(value, tuple) else (value,):
            if is_dataclass(part) and type(part) in FIELDS:
                check_blindable(part)


def rounded(values: ArrayLike, digits: int) -> FloatArray:
    """Keep so many significant digits of positive values, which hides any ratio of two counts."""
    unit = 10 ** (np.floor(np.log10(values)) + 1 - digits)
    return np.round(values / unit) * unit


def without_clues(data: DataSet, counts: IntArray | None) -> DataSet:
    """Return `data` with blind `counts`, and without all that blinding does not shift.

    With None for `counts` the true ones stay, and the area goes, so that no fit can use them.
    """
    survey = data.survey
    maps = survey.maps and replace(survey.maps, clusters=None)
    data = replace(
        data,
        blind=True,
        origin=f"BLIND. {data.origin}",
        truth={},
        cells=None,
        lensing_masses=None,
        galaxy_wtheta=None,
        # Their randoms may be the clusters', whose number would show the clusters' own.
        galaxies=tuple(replace(x, noise=float(rounded(x.noise, 2))) for x in data.galaxies),
        survey=replace(survey, maps=maps),
    )
    if counts is None:
        no_area = replace(data.survey, area=None, area_error=0.0, slice_areas=(), area_curve=None)
        return replace(data, survey=no_area)
    true = np.array([each.count for each in data.samples])
    survey = replace(
        data.survey,
        dropped=(),
        abundances=(),
        delta=None,
        sz_delta=None,
        maps=None,  # The noise in the randoms would show their number, and so the clusters'.
    )
    samples = tuple(replace(s, count=int(n)) for s, n in zip(data.samples, counts, strict=True))
    data = replace(data, samples=samples, survey=survey)
    if data.shot_noise is not None:
        # The randoms' small part of the noise would show the ratios of the true counts.
        excess = np.ceil(np.diag(data.shot_noise) * true / _NOISE_STEP) * _NOISE_STEP
        data = replace(data, shot_noise=np.diag(excess / counts))
    if measured := data.line_of_sight:
        # Any count of the spectra, or an exact share or error, would give the true counts.
        errors = measured.redshifts
        errors = replace(
            errors,
            spec_fraction=errors.spec_fraction.round(2),
            spectra=min(errors.spectra, 1),
            scale_error=float(rounded(errors.scale_error, 1 if errors.spectra else 2)),
        )
        data = replace(data, line_of_sight=replace(measured, redshifts=errors))
    return data
