"""Mock catalogues with a known truth. This file draws one, and writes it or measures it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs.footprint import depth_randoms
from clustercal.catalogs.loading import GalaxySurvey
from clustercal.catalogs.tables import has_keyword
from clustercal.data import DataSet
from clustercal.data.twopoint import table
from clustercal.errors import InputError
from clustercal.files import Outputs
from clustercal.halos.profiles import richness_radius
from clustercal.measure import Inputs, Settings, measure_catalogue
from clustercal.mocks.expected import expected_samples, expected_wtheta, integral_constraint
from clustercal.mocks.halos import clusters_from_halos, realised_relation
from clustercal.mocks.lightcone import MockPlan, draw_clusters, draw_galaxies, plan_mock
from clustercal.mocks.settings import MockSettings, read_mock_settings
from clustercal.mocks.survey import Sky, draw_sources, mock_sky
from clustercal.version import VERSION

__all__ = ["clusters_from_halos", "draw_clusters", "draw_galaxies", "measure_mock", "plan_mock"]
__all__ += ["expected_samples", "expected_wtheta", "integral_constraint", "read_mock_settings"]

# --------------------------------------------------------------------------------------------------
# Write a mock from a config file, or measure one without writing it.


def run(config_path: str | Path, overrides: Sequence[str] = ()) -> None:
    """Write a mock's clusters, members and randoms, and print a summary.

    Besides a survey's columns, `clusters.fits` has `DELTA_TRUE`; `Z_TRUE` and `BIAS`, or a halo's
    `MASS`; and with `[counting]` the halo's own richness, `LAMBDA_MEMBERS`.

    The limits are 600 million cells, 30 million clusters, 100 million members and 30 million
    sources. For a deep survey raise `[mock] cell`, or make each slice apart.
    """
    settings = read_mock_settings(config_path, overrides)
    output_paths(settings)
    galaxies = None
    if settings.halos.file:
        sky = mock_sky(settings)
        clusters = clusters_from_halos(settings, sky)
        print(_relation(clusters))
    else:
        plan = plan_mock(settings)
        sky, clusters = plan.sky, draw_clusters(plan, settings.mock.seed)
        galaxies = draw_galaxies(plan, settings.mock.seed)
        if plan.finder:
            print(_counted(plan.truth))
        print(
            f"The mock's xi(r) is within {plan.accuracy:.1%} of the model's beyond "
            f"{2 * settings.mock.cell:g} Mpc; do not fit much smaller separations."
        )
    print(f"Effective area: {sky.area / SQUARE_DEGREE:,.0f} square degrees")
    for path, rows in write_mock(clusters, settings, sky, galaxies).items():
        print(f"Wrote {path} ({rows:,} rows)")


def _counted(truth: dict[str, float]) -> str:
    named = {key.partition("--")[2]: value for key, value in truth.items()}
    values = (f"{name} = {named[name]:.3f}" for name in ("ln_a", "alpha", "beta", "sigma", "boost"))
    return f"At the observed richness, the truth is {', '.join(values)}."


def _relation(clusters: Catalogue) -> str:
    if (found := realised_relation(clusters)) is None:
        return "There are too few clusters to fit the relation that their halos really have."
    relation, errors = found
    fitted = zip(vars(relation).items(), errors, strict=False)
    values = "".join(f"{name} = {value:.3f} +- {error:.3f}, " for (name, value), error in fitted)
    return f"The clusters' own halos have {values}sigma = {relation.sigma:.3f}"


def measure_mock(
    plan: MockPlan,
    clusters: Catalogue,
    settings: Settings,
    seed: int,
    centres: FloatArray | None = None,
    galaxies: Catalogue | None = None,
) -> DataSet:
    """Return the data vector of clusters from `draw_clusters`, and any `draw_galaxies`.

    The mock's footprint and region replace those of `settings`, whose files are not read. Randoms
    are drawn from `seed`, [randoms] multiple for each cluster. Every condition is the mock's one.
    `centres` are jackknife patch centres, to save finding them for each of many mocks.
    """
    sky = plan.sky
    area = sky.area / SQUARE_DEGREE
    settings = replace(
        settings,
        region=replace(settings.region, **vars(sky.footprint.region), area=area),
        randoms=replace(settings.randoms, seed=seed),
        output=replace(settings.output, origin=f"Mock {seed} from clustercal; not real data"),
    )
    maps = dict.fromkeys(settings.conditions, sky.condition)
    others = None if galaxies is None else GalaxySurvey(galaxies)
    inputs = Inputs(clusters, footprint=sky.footprint, maps=maps, galaxies=others)
    return measure_catalogue(inputs, settings, centres=centres)


# --------------------------------------------------------------------------------------------------
# A mock's files, in the layout of the public redMaPPer catalogues.

# Their table then takes 2.4 GB.
MAX_MEMBERS = 100_000_000
# Galaxies are so many that a few randoms for each add little noise.
_RANDOMS_PER_GALAXY = 10
# The header keyword by which a mock knows its own files.
_MARK = "CLCALMOC"


def _outputs(settings: MockSettings) -> Outputs:
    cure = "choose another [output] folder"
    return Outputs(settings.output.folder, "mock", cure, lambda path: has_keyword(path, _MARK))


def output_paths(settings: MockSettings) -> dict[str, Path]:
    """Return the files to write, and refuse to replace any that is not a mock's."""
    names = ["clusters", "members", "randoms", *["condition"] * bool(settings.conditions.gradient)]
    names += ["galaxies", "galaxy_randoms"] * bool(settings.galaxies.density)
    names += ["sources"] * bool(settings.shear.density)
    paths = {name: settings.output.folder / f"{name}.fits" for name in names}
    inputs = [settings.halos.file, settings.footprint.file, *settings.footprint.veto]
    for path in paths.values():
        if any(each and each.resolve() == path.resolve() for each in inputs):
            raise InputError(
                f"{path} is an input, and would be overwritten. Choose another [output] folder."
            )
    _outputs(settings).check(path.name for path in paths.values())
    return paths


def write_mock(
    clusters: Catalogue, settings: MockSettings, sky: Sky, galaxies: Catalogue | None = None
) -> dict[Path, int]:
    """Write all the files before replacing any, and return the number of rows in each."""
    rng = np.random.default_rng([settings.mock.seed, 2])
    makers = {
        "clusters": lambda: _clusters(clusters),
        "members": lambda: _members(clusters, rng),
        "randoms": lambda: _randoms(clusters, sky, settings.output.randoms, rng),
        "condition": lambda: _condition(sky),
        "sources": lambda: _sources(draw_sources(clusters, settings, sky)),
    }
    if galaxies is not None:
        columns = {"Z": galaxies.z, "Z_ERR": galaxies.z_err}
        makers["galaxies"] = lambda: _points("GALAXIES", galaxies, columns)
        makers["galaxy_randoms"] = lambda: _galaxy_randoms(galaxies, sky, rng)
    primary = fits.PrimaryHDU()
    primary.header[_MARK] = VERSION, "a mock from this version of clustercal"
    primary.header["SEED"] = settings.mock.seed
    rows = {}
    with _outputs(settings).writing() as scratch:
        for name, path in output_paths(settings).items():
            hdu = makers[name]()
            fits.HDUList([primary, hdu]).writeto(scratch / path.name)
            rows[path] = hdu.header["NAXIS2"]
    return rows


def _points(name: str, points: Catalogue, columns: dict[str, Any]) -> fits.BinTableHDU:
    hdu = table(name, {"RA": np.degrees(points.ra), "DEC": np.degrees(points.dec)} | columns)
    hdu.columns["RA"].unit = hdu.columns["DEC"].unit = "deg"
    return hdu


def _clusters(clusters: Catalogue) -> fits.BinTableHDU:
    number = np.arange(1, len(clusters) + 1, dtype=np.int32)
    measured = {"Z_LAMBDA": "z", "Z_LAMBDA_ERR": "z_err", "LAMBDA": "richness"}
    columns = {"ID": number, "NAME": np.strings.add(b"MOCK", number.astype("S9"))}
    columns |= {column: clusters[name] for column, name in measured.items()}
    columns |= {name.upper(): values for name, values in clusters.columns.items()}
    columns |= {"Z_SPEC": clusters["z_spec"], "DELTA_TRUE": clusters["delta"]}
    hdu = _points("CLUSTERS", clusters, columns)
    for name, value in clusters.truth.items():
        hdu.header[f"HIERARCH TRUTH {name.upper()}"] = value
    return hdu


def _members(clusters: Catalogue, rng: np.random.Generator) -> fits.BinTableHDU:
    """Return members whose probabilities sum to the richness, and whose radii give Delta.

    Their mean radius is half of redMaPPer's (richness / 100)^0.2 Mpc/h, times 1 + Delta.
    """
    richness = clusters["richness"]
    count = np.ceil(richness).astype(int)
    if count.sum() > MAX_MEMBERS:
        raise InputError(
            f"The mock would have {count.sum():,} members; the limit is {MAX_MEMBERS:,}. Raise the "
            "low end of [richness] range, or narrow [region]."
        )
    host = np.repeat(np.arange(len(clusters), dtype=np.int32), count)
    radius = rng.uniform(0.05, 1, len(host))
    mean = richness_radius(richness) / 2 * (1 + clusters["delta"])
    radius *= (mean * count / np.bincount(host, radius))[host]
    columns = {"R": radius, "P": (richness / count)[host]}
    columns |= dict.fromkeys(("P_FREE", "THETA_I", "THETA_R"), np.ones(len(host), np.float32))
    return table("MEMBERS", {"ID": host + 1} | _single(columns))


def _single(columns: dict[str, Any]) -> dict[str, Any]:
    """Return the columns in single precision, which halves the largest files."""
    return {name: values.astype(np.float32, copy=False) for name, values in columns.items()}


def _randoms(
    clusters: Catalogue, sky: Sky, multiple: int, rng: np.random.Generator
) -> fits.BinTableHDU:
    bare = Catalogue(clusters.ra, clusters.dec, z=clusters.z, richness=clusters.richness)
    randoms = depth_randoms(sky.footprint, bare, multiple, rng)
    columns = {"Z": randoms["z"], "LAMBDA": randoms["richness"], "WEIGHT": randoms["weight"]}
    return _points("RANDOMS", randoms, _single(columns))


def _galaxy_randoms(galaxies: Catalogue, sky: Sky, rng: np.random.Generator) -> fits.BinTableHDU:
    bare = replace(galaxies, richness=np.ones(len(galaxies)))
    randoms = depth_randoms(sky.footprint, bare, _RANDOMS_PER_GALAXY, rng)
    return _points("RANDOMS", randoms, {"Z": randoms.z, "WEIGHT": randoms.weight})


def _sources(sources: Catalogue) -> fits.BinTableHDU:
    columns = {"E1": sources.columns["e1"], "E2": sources.columns["e2"], "Z": sources["z"]}
    return _points("SOURCES", sources, _single(columns))


def _condition(sky: Sky) -> fits.BinTableHDU:
    hdu = table("CONDITION", _single({"CONDITION": sky.condition.values}))
    hdu.header.update(PIXTYPE="HEALPIX", ORDERING="NESTED", COORDSYS="C", NSIDE=sky.condition.nside)
    return hdu
