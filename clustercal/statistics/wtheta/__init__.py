"""w(theta): the angular correlation of clusters, and of clusters with galaxies.

This file has its record, `Correlations`, and how that is stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from clustercal.arrays import ARCMIN, BoolArray, FloatArray, IntArray, is_positive_definite
from clustercal.data.samples import Sample, slices_of
from clustercal.data.storage import MEASURE_AGAIN, Edit, Points, Storage, pair_labels
from clustercal.errors import InputError

if TYPE_CHECKING:
    from astropy.io.fits import HDUList
    from sacc import Sacc

    from clustercal.data import DataSet

_ENOUGH_PAIRS = 100  # With so many, a jackknife has the shot noise to 10%.


@dataclass(frozen=True)
class Jackknife:
    """A covariance estimated from `patches` parts of the sky."""

    covariance: FloatArray
    method: str
    patches: int


@dataclass(frozen=True)
class Correlations:
    """Rows of w(theta), each for two samples and one bin of angle, in radians.

    Attributes
    ----------
    first, second
        The samples, counted from 0.
    pairs, random_share
        The weighted number of pairs of clusters, and the fraction of all pairs of their randoms.
    covariance
        The one that fits use.
    patches
        The number of jackknife patches behind `covariance`; 0 if it has no sampling noise.
    jackknife
        The jackknife's estimate, where `covariance` is the analytic one.
    rough
        The rows for which `covariance` holds only a rough variance. Fits leave them out.
    influence
        [row, patch]. What each of `Survey.patches` adds to w, to first order.
    """

    first: IntArray
    second: IntArray
    angle_bin: IntArray
    theta_min: FloatArray
    theta_max: FloatArray
    w: FloatArray
    pairs: FloatArray
    covariance: FloatArray
    covariance_method: str
    patches: int
    jackknife: Jackknife | None = None
    random_share: FloatArray | None = None
    rough: BoolArray | None = None
    influence: FloatArray | None = None

    @property
    def theta(self) -> FloatArray:
        """The geometric centre of each row's angular bin."""
        return np.sqrt(self.theta_min * self.theta_max)

    @property
    def error(self) -> FloatArray:
        """The standard deviation of each row."""
        return np.sqrt(np.diag(self.covariance))

    @property
    def solid_angle(self) -> FloatArray:
        """The area of each row's annulus, in steradians."""
        return 4 * np.pi * (np.sin(self.theta_max / 2) ** 2 - np.sin(self.theta_min / 2) ** 2)

    @property
    def pair_density(self) -> FloatArray:
        """Each measured row's share of all pairs of randoms, per steradian of its annulus."""
        assert self.random_share is not None
        return self.random_share / self.solid_angle

    @property
    def usable(self) -> BoolArray:
        """The rows that `covariance` can weigh in a fit."""
        return np.ones(len(self.w), dtype=bool) if self.rough is None else ~self.rough

    def select(self, keep: BoolArray | IntArray) -> "Correlations":
        """Return the rows that a mask or a list of indices names."""
        index, other = np.arange(len(self.w))[keep], self.jackknife
        both = np.ix_(index, index)
        columns = {name: each[keep] for name, each in _columns(self).items()}
        jackknife = other and replace(other, covariance=other.covariance[both])
        return replace(self, **columns, covariance=self.covariance[both], jackknife=jackknife)

    def with_covariance(self, matrix: FloatArray, method: str, patches: int = 0) -> "Correlations":
        """Return these rows with another covariance, which holds for all of them."""
        rows = replace(self, covariance=matrix, covariance_method=method, patches=patches)
        return replace(rows, rough=None)

    def with_jackknife(self) -> "Correlations":
        """Return these rows with the jackknife as their covariance, if they have one."""
        if (other := self.jackknife) is None:
            return self
        rows = self.with_covariance(other.covariance, other.method, other.patches)
        return replace(rows, jackknife=None)

    def with_analytic(self, covariance: FloatArray, rough: BoolArray) -> "Correlations":
        """Return these rows with an analytic covariance, and any jackknife kept as `jackknife`.

        The `rough` rows, for which it fails, get the larger of the two variances.
        """
        own = Jackknife(self.covariance, self.covariance_method, self.patches)
        jackknife = own if self.patches else self.jackknife
        rows = replace(self.with_covariance(covariance, "analytic"), jackknife=jackknife)
        return rows.with_rough(rough, np.diag(self.covariance))

    def with_rough(self, rough: BoolArray, least: FloatArray | float) -> "Correlations":
        """Return these rows with the `rough` ones uncorrelated, with at least that variance."""
        matrix = np.where(rough | rough[:, np.newaxis], 0.0, self.covariance)
        matrix[rough, rough] = np.fmax(np.diag(self.covariance), least)[rough]
        return replace(self, covariance=matrix, rough=rough if rough.any() else None)


def _columns(rows: Correlations) -> dict[str, Any]:
    return {name: x for name, x in vars(rows).items() if np.ndim(x) and name != "covariance"}


def join_rows(one: Correlations, other: Correlations, between: FloatArray) -> Correlations:
    """Return two sets of rows as one, given the covariance `between` them, [one, other]."""
    ours, theirs = _columns(one), _columns(other)
    joined: dict[str, Any] = dict.fromkeys(ours) | {
        name: np.concatenate([ours[name], theirs[name]]) for name in ours.keys() & theirs.keys()
    }
    joined["rough"] = None
    covariance = np.block([[one.covariance, between], [between.T, other.covariance]])
    return replace(one, **joined, covariance=covariance, jackknife=None)


def describe_angles(samples: Sequence[Sample], rows: Correlations, chosen: BoolArray) -> str:
    """Return the range of angles of the chosen rows in each slice, for messages."""
    of_sample = slices_of(samples)
    slices = np.maximum(of_sample[rows.first], of_sample[rows.second])
    return " and ".join(
        f"{rows.theta_min[own].min() / ARCMIN:.4g}' to {rows.theta_max[own].max() / ARCMIN:.4g}' "
        f"in slice {index + 1}"
        for index in np.unique(slices)
        if (own := chosen & (slices == index)).any()
    )


def whole_slices(
    samples: Sequence[Sample], rows: Correlations, shot_noise: FloatArray | None = None
) -> tuple[Correlations, FloatArray]:
    """Average the cross-slice rows over richness, for each two slices and each angle.

    Returns
    -------
    merged
        Its `first` and `second` index slices, not samples.
    matrix
        ``merged.w = matrix @ rows.w``; apply it to a model of `rows` too.

    Notes
    -----
    Each pair of samples counts by the product of their summed weights. Where a slice's samples
    share their randoms, this is exactly the estimate from the undivided slices.

    A jackknife sees only the pairs that were found, and a sparse row may have none. So, given
    `DataSet.shot_noise`, such a row's error is at least that of the pairs that it expects.
    """
    slice_of = slices_of(samples)
    total = np.array([sample.count * sample.mean_weight for sample in samples])
    near, far = np.sort([slice_of[rows.first], slice_of[rows.second]], axis=0)
    labels = np.column_stack([near, far, rows.angle_bin])
    kinds = np.unique(labels[near != far], axis=0)
    belongs = (kinds[:, np.newaxis] == labels).all(axis=2)
    matrix = belongs * total[rows.first] * total[rows.second]
    matrix /= matrix.sum(axis=1, keepdims=True)
    covariance = matrix @ rows.covariance @ matrix.T
    if shot_noise is not None and rows.random_share is not None:
        noise = np.diag(shot_noise)
        poisson = matrix**2 @ (noise[rows.first] * noise[rows.second] / rows.random_share)
        unseen = np.maximum(poisson - np.diag(covariance), 0) * (poisson > 1 / _ENOUGH_PAIRS)
        covariance += np.diag(unseen)
    example = belongs.argmax(axis=1)
    merged = replace(
        rows,
        first=kinds[:, 0],
        second=kinds[:, 1],
        angle_bin=kinds[:, 2],
        theta_min=rows.theta_min[example],
        theta_max=rows.theta_max[example],
        w=matrix @ rows.w,
        pairs=belongs @ rows.pairs,
        covariance=covariance,
        jackknife=None,
        random_share=None,
        rough=None,
        influence=None,
    )
    return merged, matrix


def paired_areas(rows: Correlations) -> FloatArray:
    """Return the area that each sample's randoms cover, from their pairs in each measured row.

    Notes
    -----
    The share per steradian of annulus is the fraction of pairs that the edges leave, over the
    area. It falls linearly at small angles, so a line through it gives the area. Holes much
    smaller than the angles do not show.
    """
    density = rows.pair_density
    random_share = density * rows.solid_angle
    autos = ((rows.first == each) & (rows.second == each) for each in np.unique(rows.first))
    return np.array([_area(rows.theta[own], density[own], random_share[own]) for own in autos])


def _area(theta: FloatArray, density: FloatArray, share: FloatArray) -> float:
    straight = (density > 0.7 * density[:2].mean()) | (np.arange(len(theta)) < 2)
    theta, density, share = theta[straight], density[straight], share[straight]
    mean = np.average(density, weights=share)
    if len(theta) == 1:
        return 1 / mean
    at_zero = np.polyfit(theta, density, 1, w=np.sqrt(share))[1]
    # Bins that are close together give a noisy slope. Allow ten times that of a round survey.
    steepest = 1 + 10 * np.average(theta, weights=share) * np.sqrt(4 * mean / np.pi)
    return 1 / float(np.clip(at_zero, mean, mean * steepest))


def with_rows(data: "DataSet", rows: Correlations, fitted: BoolArray) -> "DataSet":
    """Return `data` with the `fitted` rows as its w(theta), and any others as `cross_slices`."""
    if fitted.all():
        return replace(data, wtheta=rows, cross_slices=None, cross_covariance=None)
    others = replace(rows.select(~fitted), influence=None)
    between = rows.covariance[np.ix_(fitted, ~fitted)]
    return replace(data, wtheta=rows.select(fitted), cross_slices=others, cross_covariance=between)


def all_rows(data: "DataSet", within: Correlations) -> Correlations:
    """Undo `with_rows`: return the rows `within` the fit, and then any between slices."""
    if data.cross_slices is None or data.cross_covariance is None:
        return within
    rows = join_rows(within, data.cross_slices, data.cross_covariance)
    if within.influence is None:
        return rows
    added = len(data.cross_slices.w)
    return replace(rows, influence=np.pad(within.influence, ((0, added), (0, 0))))


def _check_rows(rows: Correlations, n_samples: int, where: str) -> None:
    n = len(rows.w)
    if n == 0 or rows.covariance.shape != (n, n):
        raise InputError(
            f"{where}: {n} rows but a covariance of shape {rows.covariance.shape}. {MEASURE_AGAIN}"
        )
    bins = np.sort([rows.first, rows.second], axis=0)
    _, first_seen = np.unique(np.vstack([bins, rows.theta_min]), axis=1, return_index=True)
    symmetric = abs(rows.covariance - rows.covariance.T) <= 1e-8 * np.outer(rows.error, rows.error)
    is_range = (rows.theta_min > 0) & (rows.theta_min < rows.theta_max) & (rows.theta_max < 3.1416)
    faults = {
        "w is not finite": ~np.isfinite(rows.w),
        "the covariance is not finite": ~np.isfinite(rows.covariance).all(axis=1),
        "the covariance is not symmetric": ~symmetric.all(axis=1),
        f"a sample is not among 1 to {n_samples}": (bins[0] < 0) | (bins[1] >= n_samples),
        "the angles are not a range within 0 to 180 degrees": ~is_range,
        "an earlier row is repeated": ~np.isin(np.arange(n), first_seen),
    }
    for fault, bad in faults.items():
        if bad.any():
            raise InputError(f"{where}: {fault} in row {np.argmax(bad) + 1}. {MEASURE_AGAIN}")


def _check(data: "DataSet", where: str) -> None:
    if (rows := data.wtheta) is not None:
        _check_rows(rows, len(data.samples), f"{where}, wtheta")
        if rows.jackknife:
            _check_rows(rows.with_jackknife(), len(data.samples), f"{where}, wtheta")
        if not is_positive_definite(rows.covariance):
            raise InputError(
                f"{where}: the covariance is not symmetric and positive definite. "
                "Measure again with more jackknife patches, or with fewer or wider bins."
            )
    if data.cross_slices is not None:
        _check_rows(data.cross_slices, len(data.samples), f"{where}, cross-slice rows")
    if data.galaxy_wtheta is not None:
        _check_rows(data.galaxy_wtheta, len(data.tracers), f"{where}, rows with galaxies")


def _to_fits(data: "DataSet") -> list[Any]:
    """Lay out the fitted rows as CosmoSIS's twopoint format asks, and the others likewise."""
    from astropy.io.fits import ImageHDU

    from clustercal.data.twopoint import escape, narrowed, table

    def with_method(hdu: Any, method: str, patches: int) -> Any:
        hdu.header["COVMETH"] = (escape(method), "source of the covariance")
        hdu.header["NPATCH"] = (patches, "jackknife patches; 0 if the covariance is exact")
        return hdu

    def rows_table(name: str, rows: Correlations) -> Any:
        columns = {
            "BIN1": rows.first + 1,
            "BIN2": rows.second + 1,
            "ANGBIN": rows.angle_bin,
            "VALUE": rows.w,
            "ANG": rows.theta / ARCMIN,
            "ANGLEMIN": rows.theta_min / ARCMIN,
            "ANGLEMAX": rows.theta_max / ARCMIN,
            "NPAIRS": rows.pairs,
            "RANDOM_SHARE": rows.random_share,
            "ROUGH": rows.rough,
            "INFLUENCE": None if rows.influence is None else narrowed(rows.influence),
        }
        hdu = table(name, {label: each for label, each in columns.items() if each is not None})
        for column in ("ANG", "ANGLEMIN", "ANGLEMAX"):
            hdu.columns[column].unit = "arcmin"
        return with_method(hdu, rows.covariance_method, rows.patches)

    hdus = []
    if rows := data.wtheta:
        covariance, values = ImageHDU(rows.covariance, name="COVMAT"), rows_table("wtheta", rows)
        covariance.header.update({"COVDATA": True, "NAME_0": "wtheta", "STRT_0": 0})
        values.header.update({"2PTDATA": True, "QUANT1": "GPR", "QUANT2": "GPR"})
        values.header.update(WINDOWS="SAMPLE", KERNEL_1="nz_cluster", KERNEL_2="nz_cluster")
        hdus += [covariance, values]
        if jackknife := rows.jackknife:
            image = ImageHDU(jackknife.covariance, name="JACKKNIFE_COVMAT")
            hdus.append(with_method(image, jackknife.method, jackknife.patches))
    if data.cross_slices is not None:
        hdus.append(rows_table("CROSS_SLICES", data.cross_slices))
        hdus.append(ImageHDU(data.cross_slices.covariance, name="CROSS_COVMAT"))
    if data.cross_covariance is not None:
        hdus.append(ImageHDU(data.cross_covariance, name="JOINT_COVMAT"))
    return hdus


def _from_fits(hdus: "HDUList") -> dict[str, Any]:
    from astropy import units

    from clustercal.data.twopoint import floats, unescape

    def read_rows(name: str, covariance: str) -> Correlations | None:
        if name not in hdus:
            return None
        hdu, table = hdus[name], hdus[name].data
        labels = hdu.columns.names
        theta_min, theta_max = (
            floats(table[each]) * units.Unit(hdu.columns[each].unit).to(units.rad)
            for each in ("ANGLEMIN", "ANGLEMAX")
        )
        return Correlations(
            first=table["BIN1"].astype(np.int64) - 1,
            second=table["BIN2"].astype(np.int64) - 1,
            angle_bin=table["ANGBIN"].astype(np.int64),
            theta_min=theta_min,
            theta_max=theta_max,
            w=floats(table["VALUE"]),
            pairs=floats(table["NPAIRS"]),
            covariance=floats(hdus[covariance].data),
            covariance_method=unescape(hdu.header["COVMETH"]),
            patches=hdu.header["NPATCH"],
            random_share=floats(table["RANDOM_SHARE"]) if "RANDOM_SHARE" in labels else None,
            rough=np.array(table["ROUGH"], dtype=bool) if "ROUGH" in labels else None,
            influence=floats(table["INFLUENCE"]) if "INFLUENCE" in labels else None,
        )

    rows = read_rows("wtheta", "COVMAT")
    if rows and "JACKKNIFE_COVMAT" in hdus:
        matrix, cards = floats(hdus["JACKKNIFE_COVMAT"].data), hdus["JACKKNIFE_COVMAT"].header
        jackknife = Jackknife(matrix, unescape(cards["COVMETH"]), cards["NPATCH"])
        rows = replace(rows, jackknife=jackknife)
    elif rows and "ANALYTIC_COVMAT" in hdus:
        # Format 1 had the jackknife in COVMAT, and NaN where the analytic covariance fails.
        analytic = floats(hdus["ANALYTIC_COVMAT"].data)
        rows = rows.with_analytic(analytic, np.isnan(np.diag(analytic)))
    return {
        "wtheta": rows,
        "cross_slices": read_rows("CROSS_SLICES", "CROSS_COVMAT"),
        "cross_covariance": floats(hdus["JOINT_COVMAT"].data) if "JOINT_COVMAT" in hdus else None,
    }


def _to_sacc(name: str, statistic: str, _: "Sacc", data: "DataSet") -> Points | None:
    if (rows := getattr(data, name)) is None:
        return None
    tags = {key: getattr(rows, key) / ARCMIN for key in ("theta", "theta_min", "theta_max")}
    tags["npair"] = rows.pairs
    return Points(*pair_labels(data, rows, statistic), rows.w, rows.covariance, tags)


def _from_sacc(name: str, data: "DataSet", edit: Edit) -> "DataSet":
    rows: Correlations = replace(getattr(data, name).select(edit.keep), w=edit.value)
    if edit.covariance is not None:
        # A count of patches that was left as we wrote it says nothing of the new matrix.
        patches = 0 if edit.patches == rows.patches else edit.patches
        rows = rows.with_covariance(edit.covariance, "given", patches)
    changes: dict[str, Any] = {name: rows if edit.keep.any() else None}
    if data.cross_covariance is not None and name != "galaxy_wtheta":
        between = data.cross_covariance.compress(edit.keep, axis=int(name == "cross_slices"))
        changes["cross_covariance"] = between if between.size else None
    return replace(data, **changes)


def _storage(name: str, title: str, cure: str, sacc_type: str = "xi", **others: Any) -> Storage:
    to_sacc, from_sacc = partial(_to_sacc, name, sacc_type), partial(_from_sacc, name)
    return Storage(title, cure, to_sacc, from_sacc, **others)


_WHEN_BLIND = {
    Correlations: (
        "first second angle_bin theta_min theta_max covariance_method patches rough",
        "w pairs covariance random_share influence",
    )
}
STORAGE = {
    "wtheta": _storage(
        "wtheta",
        "w(theta)",
        "Make it with `clustercal measure`",
        check=_check,
        when_blind=_WHEN_BLIND,
        fits_fields=("wtheta", "cross_slices", "cross_covariance"),
        to_fits=_to_fits,
        from_fits=_from_fits,
    ),
    # Its first rows are those of `wtheta`, and share their SACC points.
    "galaxy_wtheta": _storage(
        "galaxy_wtheta", "w(theta) of galaxies", "Measure again with a [galaxies] file"
    ),
    "cross_slices": _storage(
        "cross_slices",
        "w(theta) between slices",
        "Measure again with [cross_slices] pairs = adjacent",
        "xi_notFitted",
        when_blind=_WHEN_BLIND,
    ),
}
