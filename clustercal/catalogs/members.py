"""The member concentration Delta of each cluster, and the SZ clusters over which it is averaged."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.polynomial import legendre

from clustercal.arrays import ARCMIN, BoolArray, FloatArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs import columns as usual
from clustercal.catalogs.columns import Names, Table, as_text, row_list
from clustercal.catalogs.loading import SkyTable, read_points
from clustercal.catalogs.tables import open_table
from clustercal.counting.points import unit_vectors
from clustercal.data import DeltaSummary, Dropped
from clustercal.errors import InputError

# --------------------------------------------------------------------------------------------------
# Member concentration: Baxter et al. (2016), section 5.3.

# The usual names of the factors in a member's weight, besides its probability p.
_FACTORS: list[Names] = [[["pfree", "p_free"]], [["theta_i", "tlum"]], [["theta_r", "trad"]]]
# The polynomial for the mean radius has as many terms as leave each so many clusters.
_CLUSTERS_PER_TERM = 30
# Of the histogram of Delta that a report draws.
_DELTA_EDGES = np.linspace(-0.6, 0.6, 49)


@dataclass(frozen=True)
class MemberFile:
    """The section [members]."""

    file: Path | None = None
    """The member galaxies, from which Delta is found."""
    table: str = ""
    """As in `[clusters]`."""
    cuts: str = ""
    """As in `[clusters]`."""
    id: str = ""
    """Column of the host cluster's identifier."""
    r: str = ""
    """Column of the distance from the centre, in any one unit."""
    weights: tuple[str, ...] = ()
    """Columns whose product is a member's weight. Unset: p, and whichever of pfree, theta_i and
    theta_r are there."""


def member_radius(source: MemberFile, clusters: Catalogue) -> tuple[FloatArray, list[Dropped]]:
    """Return each cluster's mean member radius, NaN if it has no members, and the rows cut.

    Notes
    -----
    R = sum w r / sum w, over a cluster's members: Baxter et al. (2016), Eq. 21, divided by the
    summed weights. r is a member's distance from the centre, in the file's unit. Its weight is
    w = p pfree theta_i theta_r: the chance that it is a member, the chance that no richer cluster
    has claimed it, and redMaPPer's soft cuts in luminosity and in radius.
    """
    assert source.file is not None
    known, first = np.unique(clusters["identifier"], return_index=True)
    if len(known) < len(clusters):
        repeats = np.delete(clusters["row"], first)
        raise InputError(
            f"{clusters.source}: an earlier cluster's identifier is repeated in "
            f"{row_list(repeats)}, so members cannot be assigned. Set [clusters] id."
        )
    sums = np.zeros((2, len(clusters)))
    with open_table(source.file, "members", source.table) as table:
        identifier = table.need("id", source.id, usual.IDENTIFIER)
        radius = table.need("r", source.r, [["r"]])
        factors = _factors(table, source)
        for rows in table.rows([identifier, radius, *factors], source.cuts):
            r = rows.checked(radius, 0, 1e5, "a radius of 0 or more")
            chances = [rows.checked(name, 0, 1.001, "a probability") for name in factors]
            weight = np.prod(chances, axis=0, dtype=float)
            raw = rows.columns[identifier]
            raw = as_text(raw) if raw.dtype == object else raw
            hosts, host = np.unique(raw, return_inverse=True)
            labels = as_text(hosts)
            place = np.minimum(np.searchsorted(known, labels), len(known) - 1)
            weight *= (known[place] == labels)[host]
            owner = first[place][host]
            sums += [np.bincount(owner, v, len(clusters)) for v in (weight * r, weight)]
    return sums[0] / np.where(sums[1] > 0, sums[1], np.nan), table.dropped


def _factors(table: Table, source: MemberFile) -> list[str]:
    if source.weights:
        return [table.need("weights", name) for name in source.weights]
    cure = "Set [members] weights to the columns whose product is a member's weight."
    usual.refuse_unused_corrections(table.path, table.names, (), cure)
    probability = table.need("weights", "", [["p"], ["pmem", "p_mem"]])
    # redMaPPer's own PMEM is the whole product already; VizieR's PMem is p alone.
    if probability == "PMEM" and "PFREE" in table.names:
        return [probability]
    others = (table.find("weights", "", names) for names in _FACTORS)
    return [probability, *filter(None, others)]


def concentration(radius: FloatArray, richness: FloatArray, z: FloatArray) -> FloatArray:
    """Return Delta for the clusters of one redshift slice.

    Notes
    -----
    Delta = R / <R | richness, z> - 1, where R is the mean member radius: Baxter et al. (2016),
    Eq. 22. The logarithm of the mean is a polynomial in (ln richness, z), at most cubic,
    fitted without bins so that no cell can be empty. The fit makes the sum of Delta times each of
    the polynomial's terms vanish, so Delta has no mean and no trend.
    """
    coordinates = np.log(richness, dtype=float), z.astype(float)
    x, y = (2 * (v - v.min()) / (np.ptp(v) or 1) - 1 for v in coordinates)  # from -1 to 1
    degree = sum(len(z) >= _CLUSTERS_PER_TERM * terms for terms in (3, 6, 10))
    powers = np.add.outer(np.arange(degree + 1), np.arange(degree + 1)).ravel()
    basis = legendre.legvander2d(x, y, [degree, degree])[:, powers <= degree]
    projector = np.linalg.pinv(basis, rcond=1e-10)
    mean = np.full(len(z), radius.mean())
    for _ in range(200):
        step = basis @ (projector @ (radius / mean - 1))
        # Shortening the whole step, unlike clipping it, keeps ln(mean) a polynomial.
        mean *= np.exp(step / max(1, 2 * np.abs(step).max()))
        if np.abs(step).max() < 1e-12:
            break
    return radius / mean - 1


def summarise_delta(clusters: Catalogue, richness_edges: FloatArray) -> DeltaSummary:
    """Return the mean of Delta with its standard error, and its distribution against richness."""
    delta, richness = clusters["delta"].astype(float), clusters["richness"].astype(float)
    inside = np.clip(delta, _DELTA_EDGES[0], _DELTA_EDGES[-1])
    counts = np.histogram2d(richness, inside, [richness_edges, _DELTA_EDGES])[0]
    which = np.digitize(richness, richness_edges[1:-1])
    groups = [which == k for k in range(len(richness_edges) - 1)]
    return DeltaSummary(
        count=len(delta),
        mean=float(delta.mean()),
        error=float(delta.std(ddof=1) / np.sqrt(len(delta))),
        richness_edges=richness_edges,
        delta_edges=_DELTA_EDGES,
        counts=counts,
        richness=np.array([richness[g].mean() if g.sum() > 1 else np.nan for g in groups]),
        scatter=np.array([delta[g].std(ddof=1) if g.sum() > 1 else np.nan for g in groups]),
    )


# --------------------------------------------------------------------------------------------------
# Find the clusters that a Sunyaev-Zel'dovich catalogue also holds.


@dataclass(frozen=True)
class SzFile(SkyTable):
    """The section [sz]."""

    file: Path | None = None
    """A catalogue, such as PSZ2, over whose counterparts Delta is averaged."""
    match: Literal["name", "position"] | None = None
    """`name` or `position`. Unset, it is by name if both files have names."""
    name: str = ""
    """Column of the optical counterpart's name; usually `REDMAPPER`."""
    z: str = ""
    """Column of redshift. A source with none matches nothing by position."""
    radius: float = 10.0
    """Matching radius in arcmin. The richest cluster within it is the match."""
    z_tolerance: float = 0.03
    """The greatest difference in redshift, over 1 + z."""


def match_sz(source: SzFile, clusters: Catalogue) -> BoolArray:
    """Say which clusters are in the SZ catalogue: by name if both have names, else by position."""
    assert source.file is not None
    with open_table(source.file, "sz", source.table) as table:
        name = table.find("name", source.name, [["redmapper"]])
        named = name is not None and clusters.name is not None
        if source.match == "position" or not (named or source.match or source.name):
            return _by_position(table, source, clusters)
        if name is None or clusters.name is None:
            raise InputError(
                f"{table.path}: matching by name needs the clusters' names in both files. Set "
                "[sz] name and [clusters] name, or [sz] match = position."
            )
        chunks = table.rows([name], source.cuts)
        listed = np.concatenate([as_text(rows.columns[name]) for rows in chunks])
    ours, theirs = (
        np.array(["".join(name.lower().split()) for name in names.tolist()])
        for names in (clusters.name, listed)
    )
    return np.isin(ours, theirs) & (ours != "")


def _by_position(table: Table, source: SzFile, clusters: Catalogue) -> BoolArray:
    """Take the richest cluster near each SZ source. Sources without a redshift match nothing."""
    from scipy.spatial import KDTree

    redshift = table.need("z", source.z, usual.REDSHIFT)
    sources = read_points(table, source, {"z_spec": redshift})
    tree, chord = KDTree(unit_vectors(clusters.points).T), 2 * np.sin(source.radius * ARCMIN / 2)
    nearby = tree.query_ball_point(unit_vectors(sources.points).T, chord)
    matched = np.zeros(len(clusters), dtype=bool)
    for near, z in zip(nearby, sources["z_spec"], strict=True):
        if near := [i for i in near if abs(clusters["z"][i] - z) < source.z_tolerance * (1 + z)]:
            matched[max(near, key=lambda i: clusters["richness"][i])] = True
    return matched
