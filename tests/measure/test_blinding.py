from dataclasses import dataclass, fields, is_dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import issparse

from clustercal import InputError, Model, read_datavector, write_datavector, write_report
from clustercal.config import parse_config
from clustercal.data import Survey
from clustercal.files import shipped_root
from clustercal.inference.surveys import require_independent
from clustercal.measure import read_settings, run, summary
from clustercal.measure.blinding import FIELDS, MASS_SHIFT, Shift, blind

PHRASE = "seven green herons"
SHIFT = Shift.of(PHRASE)
OPPOSITE = next(x for x in "abcdefghijk" if Shift.of(x).ln_mass * SHIFT.ln_mass < 0)


@pytest.fixture(scope="module")
def true():
    """SDSS, as it is between the counting and the analytic covariances."""
    data = read_datavector(shipped_root() / "data" / "sdss_dr8_ngc.fits")
    return replace(
        data,
        wtheta=data.wtheta.with_jackknife(),
        line_of_sight=replace(data.line_of_sight, factors=None),
        truth={"mass_richness--ln_a": 33.4},
    )


@pytest.fixture(scope="module")
def hidden(true):
    return blind(true, PHRASE)


def counts(data):
    return np.array([sample.count for sample in data.samples])


def test_the_phrase_alone_sets_a_shift_of_either_sign():
    assert Shift.of(" seven  green herons") == SHIFT != Shift.of(PHRASE + ".")
    masses = np.array([Shift.of(str(n)).ln_mass for n in range(400)])
    assert np.all((abs(masses) >= MASS_SHIFT[0]) & (abs(masses) <= MASS_SHIFT[1]))
    assert np.mean(masses > 0) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("factor", [1 / 2, 1 / 8], ids=["some bins", "every bin"])
def test_samples_below_richness_20_are_shifted_like_the_others(true, factor):
    """The same clusters, with a richness that counts fewer of their galaxies."""
    samples = tuple(
        replace(
            each,
            richness_range=tuple(factor * np.array(each.richness_range)),
            nodes=replace(each.nodes, richness=factor * each.nodes.richness),
        )
        for each in true.samples
    )
    true = replace(true, survey=replace(true.survey, area=None))
    poor = replace(true, samples=samples, proxy=replace(true.proxy, pivot=35 * factor))
    found, expected = blind(poor, PHRASE), blind(true, PHRASE)
    assert found.wtheta.w == pytest.approx(expected.wtheta.w, abs=1e-3)
    assert found.line_of_sight.rows.xi == pytest.approx(expected.line_of_sight.rows.xi, abs=0.01)


def test_data_without_noise_move_onto_the_shifted_model(true):
    model, values = Model(true), {"mass_richness.ln_a": 33.4, "selection_bias.boost": 0.2}
    values |= {"mass_richness.alpha": 1.2, "mass_richness.beta": 0.5}
    rows = replace(true.line_of_sight.rows, xi=model.predict(values, "line_of_sight"))
    exact = replace(
        true,
        wtheta=replace(true.wtheta, w=model.predict(values)),
        cross_slices=None,
        line_of_sight=replace(true.line_of_sight, rows=rows),
    )
    hidden, shifted = blind(exact, PHRASE), SHIFT.applied(values)
    for statistic, moved in (
        ("wtheta", hidden.wtheta.w),
        ("line_of_sight", hidden.line_of_sight.rows.xi),
    ):
        before, after = (model.predict(each, statistic) for each in (values, shifted))
        assert np.linalg.norm(moved - after) < 0.1 * np.linalg.norm(after - before)


def test_pairs_and_shot_noise_lead_back_to_the_blind_values_alone(true, hidden):
    number = counts(hidden)
    assert np.all(abs(np.log(number / counts(true))) > 0.3)
    np.testing.assert_allclose(1 / np.diag(hidden.shot_noise), number, rtol=0.03)
    separations = hidden.line_of_sight.rows
    for rows, value in ((hidden.wtheta, hidden.wtheta.w), (separations, separations.xi)):
        orders = 1 + (rows.first == rows.second)
        unclustered = number[rows.first] * number[rows.second] * rows.random_share / orders
        np.testing.assert_allclose(rows.pairs / unclustered, np.maximum(1 + value, 0))
    assert np.ptp(separations.shot_variance * unclustered) < 1e-9


def test_jackknife_errors_are_those_of_the_blind_counts(true, hidden):
    def over_poisson(rows):
        return np.median(rows.error * np.sqrt(rows.pairs) / (1 + rows.w))

    assert over_poisson(hidden.wtheta) == pytest.approx(over_poisson(true.wtheta), rel=0.1)


def test_rows_that_held_no_pair_do_not_all_lie_low(true, hidden):
    empty = true.line_of_sight.rows.pairs == 0
    assert np.median(true.line_of_sight.rows.xi[empty]) < -0.5
    assert np.mean(hidden.line_of_sight.rows.xi[empty] > 0) > 0.3


def test_what_cannot_be_shifted_is_withheld(hidden):
    survey = hidden.survey
    assert not any([hidden.truth, hidden.cells, survey.abundances, survey.dropped, survey.maps])
    with pytest.raises(InputError, match="cannot be blinded"):
        hidden.require("cells")


def test_counts_that_cannot_be_fitted_stay_true(true):
    hidden = blind(replace(true, survey=replace(true.survey, split="DELTA")), PHRASE)
    assert np.array_equal(counts(hidden), counts(true))
    assert hidden.survey.area is None


def test_blinding_knows_every_field_that_a_measurement_fills():
    added_later = {"Correlations.jackknife", "LineOfSight.factors"}
    unknown = {
        f"{kind.__name__}.{field.name}"
        for kind, names in FIELDS.items()
        for field in fields(kind)
        if field.name not in " ".join(names).split()
    }
    assert unknown == added_later, "Shift or withhold the new field, and name it in FIELDS."


def test_an_unknown_statistic_is_refused(true, monkeypatch):
    @dataclass(frozen=True)
    class Richer(Survey):
        mean_shear: float | None = None

    monkeypatch.setitem(FIELDS, Richer, FIELDS[Survey])
    with pytest.raises(InputError, match="mean_shear cannot be blinded"):
        blind(replace(true, survey=Richer(mean_shear=0.01)), PHRASE)


def test_the_command_stores_neither_the_phrase_nor_an_unblinded_copy(config, baseline, capsys):
    asked = [f"blinding.phrase={PHRASE}", "line_of_sight.edges=none", "output.sacc=blind.sacc"]
    write_datavector("replaced/wtheta.1.fits", baseline)
    with pytest.raises(InputError, match=r"wtheta\.1\.fits is not"):
        run(config, asked)
    run(config, [*asked, "output.file=blind.fits"])
    printed = capsys.readouterr().out
    assert printed.startswith("BLIND")
    assert "herons" not in printed
    for name in ("blind.fits", "blind.sacc"):
        data = read_datavector(name)
        assert data.blind
        assert "herons" not in repr(data)
        assert not np.isin(data.cross_slices.w, baseline.cross_slices.w).any()
    with pytest.raises(InputError, match="not blind in the same way"):
        run(config, [*asked, "output.file=blind.fits", f"blinding.phrase={OPPOSITE}"])
    with pytest.raises(InputError, match="does not hold the phrase"):
        read_settings(parse_config(data.config))


def differences(a, b, path=""):
    """Yield the path of every stored value in which two records differ."""
    if is_dataclass(a):
        for each in fields(a):
            name = each.name
            yield from differences(getattr(a, name), getattr(b, name), f"{path}.{name}")
    elif isinstance(a, tuple) and a and is_dataclass(a[0]):
        for one, other in zip(a, b, strict=True):
            yield from differences(one, other, path)
    elif issparse(a):
        yield from differences(a.toarray(), b.toarray(), path)
    elif not np.array_equal(a, b):
        yield path[1:]


def test_only_the_statistics_tell_opposite_shifts_apart(toy, tmp_path, caplog):
    rng, clusters = np.random.default_rng(0), toy.clusters
    z_spec = np.where(rng.random(len(clusters)) < 0.6, rng.normal(clusters.z, 0.01), np.nan)
    inputs = {
        "clusters": replace(clusters, z_spec=z_spec, columns={"DEC": clusters.dec}),
        "randoms": replace(toy.randoms, columns={"DEC": toy.randoms.dec}),
    }
    keys = ("region.area=597", "condition_dec.column=DEC", "covariance.method=both")
    keys += ("line_of_sight.edges=0 60 200", "line_of_sight.r_edges=10 40")
    said, stored = [], []
    for phrase in (PHRASE, OPPOSITE):
        caplog.clear()
        data = toy.measure(*keys, f"blinding.phrase={phrase}", **inputs)
        said.append(summary(data) + caplog.text)
        write_datavector(tmp_path / "blind.fits", data)
        stored.append(read_datavector(tmp_path / "blind.fits"))
    assert said[0] == said[1]
    assert "Photo-z errors" in said[0]
    assert "Condition dec" in said[0]

    # Each statistic, then its pairs and its errors, which follow from the shifted values.
    angular = "w pairs covariance jackknife.covariance influence"
    statistics = {
        "samples": "count",
        "wtheta": angular,
        "cross_slices": angular,
        "line_of_sight": "rows.xi rows.pairs rows.shot_variance jackknife_error",
        "line_of_sight.factors": "xi bias noise non_gaussian four_clusters three_clusters modes",
    }
    allowed = {f"{part}.{name}" for part, names in statistics.items() for name in names.split()}
    found = set(differences(*stored))
    assert found - allowed == {"shot_noise", "cross_covariance", "blind_tag"}
    assert found >= {"samples.count", "wtheta.w", "line_of_sight.rows.xi"}
    noise = [np.diag(each.shot_noise) * counts(each) for each in stored]
    np.testing.assert_allclose(*noise)
    with pytest.raises(InputError, match="not blinded with one phrase"):
        require_independent(stored, ["one.fits", "other.fits"])


def test_chains_of_different_phrases_are_not_compared(true, hidden, tmp_path, monkeypatch):
    both = (hidden, blind(true, OPPOSITE))
    results = [SimpleNamespace(posterior=SimpleNamespace(data=each)) for each in both]
    monkeypatch.setattr("clustercal.report.command.load_results", lambda *_: results)
    with pytest.raises(InputError, match="blinded with different phrases"):
        write_report(["one.txt", "other.txt"], tmp_path / "report")
