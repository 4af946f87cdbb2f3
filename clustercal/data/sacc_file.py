"""A data set as SACC, the format of LSST DESC.

`[output] sacc` writes one, and so does `write_datavector` given a name that ends in `.sacc`. A
pipeline fits it with `[clustercal] data_file = my_data.sacc`.

Every statistic is among SACC's own data points, so cuts and edits made with the `sacc` package take
effect, or are refused. These are the data types, and what you may do to each:

- `cluster_density_xi` is w(theta) of two `NZ` tracers, named as in `SAMPLES`. Its tags are `theta`,
  `theta_min`, `theta_max` (arcmin) and `npair`. You may cut it, and edit its values and covariance.
  `cluster_density_xi_notFitted` is the same between slices, where that is not fitted.
- `cluster_density_xiRPi` is xi(R, pi), which the default pipelines fit. Its tags are `r_min`,
  `r_max`, `pi_min`, `pi_max` (comoving Mpc) and `npair`. You may cut it, and edit its values.
- `clusterGalaxy_density_...` and `galaxy_density_...` are the same with galaxies, whose tracers are
  `galaxies_z1` and so on.
- `cluster_delta_sigma` is DeltaSigma in Msun/Mpc^2, without its boost factors. Its tracers are
  `bin_z`, `bin_richness` (log10) and `bin_radius` (Mpc). The type ends in `_comoving` if the
  profiles are. You may cut it, and edit its values and covariance.
- `cluster_mass_log10Mean` is any `lensing_masses` that you put in the data set, by `bin_z` and
  `bin_richness`. You may cut and edit it likewise.
- `cluster_stacked_<name>` is a statistic of your own, with one `NZ` tracer and the tag `element`.
  You may cut and edit it likewise.
- `cluster_counts_cellVariance` is the variance of the counts between cells, with one `NZ` tracer.
  Fits use the cells themselves, and removing any point removes them all.
- `cluster_counts` is the counts, by `survey`, `bin_z` and `bin_richness`. It is written if the area
  is known and the clusters are neither weighted nor split. You may remove it whole, or edit its
  covariance, also with the profiles.

Any other edit of the points or tracers is refused, and what you remove cannot be fitted.

The covariance is one whole matrix, so a file takes 8 bytes times the square of its number of
points. It is 0 between statistics, though w(theta), xi(R, pi) and the cells hold the same pairs:
fit only one of them. It has no sample variance for the counts, and is rough for the cells, so fits
take those two from the model. A covariance of the counts that you have edited is used as it stands.

What the models need besides, such as the samples' richnesses and the boost factors, is in the
metadata as a compressed twopoint file. In a file from version 0.2, so is every statistic but
w(theta) and the counts: read it and write it again before you cut or edit it.

Of another code's SACC file, the `cluster_counts` are read, as a data vector of counts alone with
exact redshifts, and their covariance if it is more than shot noise.
`measure` [adds its profiles](probes.md#add-lensing).
"""

import base64
import io
import warnings
import zlib
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from astropy.io import fits

from clustercal.arrays import SQUARE_DEGREE, IntArray, midpoints
from clustercal.data.dataset import STORAGE, DataSet, check_datavector
from clustercal.data.samples import Sample, binned_sample, nz, nz_edges
from clustercal.data.storage import BETWEEN_STATISTICS, Edit, tracer_names
from clustercal.data.survey import Survey
from clustercal.data.twopoint import from_hdus, to_hdus
from clustercal.errors import InputError, log
from clustercal.statistics.counts import COUNTS, with_covariance

if TYPE_CHECKING:
    from sacc import BaseTracer, DataPoint, Sacc


_REST = "clustercal_data_set"
# Version 1 wrote only the second.
OUR_METADATA = (_REST, "jackknife_patches")
# Lists the statistics that are points. Without it, as from version 0.2, only two are.
_NATIVE, _FIRST_NATIVE = "clustercal_points", "wtheta counts"
_BIN_TAGS = ("theta_min", "theta_max", "r_min", "r_max", "pi_min", "pi_max", "element")


def is_sacc(path: str | Path) -> bool:
    """Say whether a file is SACC, in FITS or HDF5."""
    with Path(path).open("rb") as file:
        if file.read(4) == b"\x89HDF":
            import h5py

            with h5py.File(path) as groups:
                # The visit ends at the first answer that is not None.
                return bool(groups.visititems(lambda _, item: "SACCTYPE" in item.attrs or None))
    with fits.open(path) as hdus:
        return "CLCALFMT" not in hdus[0].header and any("SACCTYPE" in x.header for x in hdus)


def open_sacc(path: str | Path) -> "Sacc":
    """Load any SACC file, without what the package prints and warns of old layouts."""
    from sacc import Sacc

    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        file = Sacc.load(str(path))
        file.mean = file.mean  # Turns masked values into NaN.
    return file


def save_sacc(path: Path, data: DataSet) -> None:
    """Write a data set as SACC, in FITS."""
    file, places = _to_sacc(data, list(STORAGE))
    if rows := data.wtheta:
        file.metadata["covariance_method"] = rows.covariance_method
        file.metadata["jackknife_patches"] = rows.patches
    if data.blind:
        file.metadata["blind"] = True
    # The rest is packed without the values, so that blinding the points leaves no copy of them.
    for name, index in places.items():
        if (storage := STORAGE[name]).is_editable:
            data = storage.from_sacc(data, Edit(np.ones(len(index), bool), np.zeros(len(index))))
    to_hdus(data).writeto(buffer := io.BytesIO())
    file.metadata[_NATIVE] = " ".join(STORAGE)
    file.metadata[_REST] = base64.b64encode(zlib.compress(buffer.getvalue())).decode()
    file.save_fits(str(path), overwrite=True)


def _label(point: "DataPoint") -> tuple[str, ...]:
    """Return what tells a point from all others, whatever its place in a file."""
    edges = (f"{point.tags[key]:.9g}" for key in _BIN_TAGS if key in point.tags)
    return (point.data_type, *sorted(point.tracers), *edges)


def _to_sacc(data: DataSet, names: list[str]) -> tuple["Sacc", dict[str, IntArray]]:
    """Return these statistics as SACC, and the indices of each one's rows among the points."""
    from sacc import DataPoint, Sacc

    file = Sacc()
    add_redshift_tracers(file, data)
    found = {name: points for name in names if (points := STORAGE[name].to_sacc(file, data))}
    index_of: dict[tuple[str, ...], int] = {}
    places = {name: np.empty(len(points.value), int) for name, points in found.items()}
    for name, points in found.items():
        for row, value in enumerate(points.value):
            tags = {key: column[row] for key, column in points.tags.items()}
            point = DataPoint(points.types[row], points.tracers[row], value, **tags)
            places[name][row] = index_of.setdefault(_label(point), len(index_of))
            if len(index_of) > len(file.data):
                file.data.append(point)
    # One whole matrix, since the package cannot save blocks once a cut has emptied one.
    covariance = np.zeros((len(file), len(file)))
    for name, points in found.items():
        covariance[np.ix_(places[name], places[name])] = points.covariance
    if data.counts_covariance and "counts" in places:
        matrix = data.counts_covariance.matrix(data)
        rows = np.r_[places["counts"], places.get("profiles", 0)][: len(matrix)]
        scale = np.sqrt(np.diag(covariance)[rows] / np.diag(matrix))  # to SACC's unit of DeltaSigma
        scale[: len(data.samples)] = 1
        covariance[np.ix_(rows, rows)] = matrix * np.outer(scale, scale)
    if found:
        file.add_covariance(covariance)
    return file, places


def load_sacc(path: str | Path) -> DataSet:
    """Read a SACC file of ours whole, or the cluster counts in another code's."""
    file = open_sacc(path)
    if _REST in file.metadata:
        packed = zlib.decompress(base64.b64decode(file.metadata[_REST]))
        data = from_hdus(fits.HDUList.fromstring(packed), path)
        try:
            data = _with_points(data, file)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
    else:
        data = counts_alone(file, path)
        log.warning("Caution: %s", " ".join(data.survey.notes))
    check_datavector(data, str(path))
    return data


def _with_points(data: DataSet, file: "Sacc") -> DataSet:
    """Return `data` with the file's points. Refuse any edit that a fit would ignore."""
    written, places = _to_sacc(data, file.metadata.get(_NATIVE, _FIRST_NATIVE).split())
    for name in sorted(written.tracers.keys() & file.tracers.keys()):
        if not _same_tracer(file.tracers[name], written.tracers[name]):
            raise InputError(
                f"the tracer {name} has been edited since clustercal wrote the file, and a fit "
                "would ignore that. Make the change in the config, and measure again."
            )
    position = _positions(written, file)
    kept = position >= 0
    # The file's values and covariance, in the order in which they were written.
    value, covariance = np.zeros(len(written)), np.zeros((len(written), len(written)))
    changed = np.zeros(covariance.shape, bool)
    if kept.any():
        value[kept], original = file.mean[position[kept]], written.covariance.dense
        covariance = file.covariance.dense[np.ix_(position, position)]
        error = np.sqrt(np.diag(original))
        changed = ~(abs(covariance - original) <= 1e-9 * np.outer(error, error))
        changed &= np.outer(kept, kept)
    between, patches = changed.copy(), int(file.metadata.get("jackknife_patches", 0))
    for name, index in places.items():
        left = index[kept[index]]
        block = np.ix_(left, left)
        given = covariance[block] if changed[block].any() else None
        data = STORAGE[name].from_sacc(data, Edit(kept[index], value[left], given, patches))
        between[block] = False
    if "counts" in places and kept[counts := places["counts"]].all():
        rows = np.r_[counts, places.get("profiles", counts[:0])]
        rows = rows[kept[rows]]
        if data.counts_covariance or changed[np.ix_(counts, rows)].any():
            data = with_covariance(data, covariance[np.ix_(rows, rows)])
        between[np.ix_(rows, rows)] = False
    if between.any():
        raise InputError(BETWEEN_STATISTICS)
    return data


def _positions(written: "Sacc", file: "Sacc") -> IntArray:
    """Return where each point that was written is in the file now, or -1 if it was cut."""
    index_of = {_label(point): k for k, point in enumerate(written.data)}
    types, position = set(written.get_data_types()), np.full(len(written), -1)
    for place, point in enumerate(file.data):
        if point.data_type not in types:
            continue
        if _label(point) not in index_of or not file.has_covariance():
            raise InputError(
                f"its {point.data_type} has lost its covariance, or has a bin twice or one that "
                "clustercal did not measure. Measure again with the bins that you want."
            )
        position[index_of.pop(_label(point))] = place
    return position


def _same_tracer(a: "BaseTracer", b: "BaseTracer") -> bool:
    keys = [key for key in ("z", "nz", "lower", "upper", "center", "sky_area") if hasattr(b, key)]
    return all(np.allclose(getattr(a, key), getattr(b, key), 1e-6, 1e-6) for key in keys)


def tracers_of(file: "Sacc", place: int) -> dict[str, "BaseTracer"]:
    """Return the tracers of one of a file's points, by their kind, such as ``bin_z``."""
    return {file.tracers[name].type_name: file.tracers[name] for name in file.data[place].tracers}


def bin_ends(tracers: dict[str, "BaseTracer"]) -> tuple[float, ...]:
    """Return a point's z_min, z_max, richness_min and richness_max. DESC stores log10(richness)."""
    z, richness = tracers["bin_z"], tracers["bin_richness"]
    ends = z.lower, z.upper, 10**richness.lower, 10**richness.upper
    return tuple(float(f"{end:.10g}") for end in ends)  # so that 20 is not 20.000000000000004


def counts_alone(file: "Sacc", path: str | Path, profiles: Sequence[int] = ()) -> DataSet:
    """Return counts in DESC's convention: by survey, bin of z and bin of log10(richness).

    `profiles` are the points of any lensing rows that will join them, for their covariance.
    """
    found: dict[Any, int] = {}
    areas = set()
    for place in (points := file.indices(COUNTS, warn_empty=False)):
        own, count = tracers_of(file, place), file.data[place].value
        if own.keys() == {"survey", "bin_z", "bin_richness"} and 0 <= count < np.inf:
            ends = bin_ends(own)
            found[ends[:2], ends[2:]] = place
            areas.add(float(own["survey"].sky_area))
    slices, bins = (sorted({key[axis] for key in found}) for axis in (0, 1))
    if not (len(points) == len(found) == len(slices) * len(bins) and len(areas) == 1):
        raise InputError(
            f"{path}: a SACC file of {', '.join(file.get_data_types())} that this clustercal "
            f"did not write. Of such a file it reads only {COUNTS}, for one "
            "survey and each bin_z and bin_richness. For w(theta), run `clustercal measure`."
        )
    places = [found[key] for key in product(slices, bins)]
    counts = iter(x if x % 1 else int(x) for x in file.mean[places].tolist())
    samples = tuple(
        binned_sample(i, j, z, richness, next(counts))
        for (i, z), (j, richness) in product(enumerate(slices), enumerate(bins))
    )
    data = DataSet(samples, origin=f"Counts from {Path(path).name}")
    if file.has_covariance() and not has_scrambled_covariance(file):
        rows = [*places, *profiles]
        data = with_covariance(data, file.covariance.dense[np.ix_(rows, rows)])
    source = (
        "the file's" if data.counts_covariance else "shot noise and the model's sample variance"
    )
    notes = [f"The counts' covariance is {source}. Redshifts and the area are taken as exact."]
    read = {COUNTS, *(file.data[each].data_type for each in profiles)}
    if unread := ", ".join(sorted(set(file.get_data_types()) - read)):
        cure = " To fit profiles too, give it to `clustercal measure` as [lensing] file."
        what = " and ".join(sorted(read))
        notes.insert(0, f"Of {Path(path).name} we read {what}, not its {unread}.")
        notes[0] += cure * (len(read) == 1)
    return replace(data, survey=Survey(area=areas.pop() * SQUARE_DEGREE, notes=tuple(notes)))


def has_scrambled_covariance(file: "Sacc") -> bool:
    """Say whether the counts' Poisson variances lie mostly in other points' rows.

    That happens if the points are added in one order, and the covariance is built in another.
    """
    counts = file.indices(COUNTS, warn_empty=False)
    others = np.delete(np.diag(file.covariance.dense), counts)
    return len(counts) > 3 and bool(np.isin(file.mean[counts], others).mean() > 0.5)


def add_redshift_tracers(file: "Sacc", data: DataSet) -> None:
    """Add the distribution in true redshift of each sample of clusters or galaxies."""
    for name, tracer in zip(tracer_names(data), data.tracers, strict=True):
        about = {"count": tracer.count}
        if isinstance(tracer, Sample):
            keys = ("z_min", "z_max", "richness_min", "richness_max")
            limits = zip(keys, (*tracer.z_range, *tracer.richness_range), strict=True)
            about |= {key: float(x) for key, x in limits if x < np.inf}
            edges, quantity = nz_edges(data.samples), "cluster_density"
        else:
            edges, quantity = nz_edges(data.galaxies), "galaxy_density"
        z = midpoints(edges)
        file.add_tracer("NZ", name, z, nz(tracer, edges), quantity=quantity, metadata=about)
