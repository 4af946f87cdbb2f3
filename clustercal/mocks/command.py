"""Write a mock from a config file, or measure one without writing it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.galaxies import GalaxySurvey
from clustercal.data import DataSet
from clustercal.measure import Inputs, Settings, measure_catalogue
from clustercal.mocks.galaxies import draw_galaxies
from clustercal.mocks.halos import clusters_from_halos, realised_relation
from clustercal.mocks.lightcone import MockPlan, draw_clusters, plan_mock
from clustercal.mocks.settings import read_mock_settings
from clustercal.mocks.survey import mock_sky
from clustercal.mocks.writing import output_paths, write_mock


def run(config_path: str | Path, overrides: Sequence[str] = ()) -> None:
    """Write a mock's clusters, members and randoms, and print a summary."""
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
    inputs = Inputs(
        clusters,
        footprint=sky.footprint,
        maps=maps,
        galaxies=None if galaxies is None else GalaxySurvey(galaxies),
    )
    return measure_catalogue(inputs, settings, centres=centres)
