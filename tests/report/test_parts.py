import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.mathtext import MathTextParser
from scipy.stats import chi2_contingency, norm, truncnorm

from clustercal import read_datavector
from clustercal.data import Abundance
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.inference.posterior import Prior
from clustercal.inference.tables import read_lensing
from clustercal.parameters import PARAMETERS
from clustercal.report.relation import Assumed, is_catalogue, power_law, published_relations
from clustercal.report.results import AT_EDGE, BY_PRIOR, prior_role
from clustercal.report.tables import Table, to_latex, to_mathtext, with_error
from clustercal.report.verdict import abundance_test, beyond_edge

LEVELS = (np.arange(200) + 0.5) / 200


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (33.9261, 0.1804, "33.93 ± 0.18"),
        (-4.44, 2.41, "−4.4 ± 2.4"),
        (1.234, 0.0996, "1.23 ± 0.10"),
        (4027.4, 130.2, "4027 ± 130"),
        (2.141e-9, 4.9e-11, "2.141e-09 ± 4.9e-11"),
    ],
)
def test_a_measurement_is_rounded_to_its_error(value, error, text):
    assert with_error(value, error) == text


def test_latex_keeps_a_users_text_as_text():
    latex = Table("t", r"50% of \input{x}", ["a_b", "α"], [["[#1]", "$&"]]).latex
    assert r"\caption{50\% of \textbackslash{}input\{x\}}" in latex
    assert r"a\_b & $\alpha$ \\" in latex
    assert r"{[}\#1{]} & \$\& \\" in latex


def test_a_wide_table_wraps_its_words_and_a_long_one_is_continued():
    rows = [["output/chain_" * 9, "33.44 ± 0.13", "a sentence " * 9]] * 50
    latex = Table("t", "Masses.", ["Chain", "Mass", "Note"], rows).latex
    columns = re.findall(r"{tabular}{p{(.*)\\linewidth}lp{(.*)\\linewidth}}", latex)
    assert len(columns) == 2
    # The masses and the gaps between the columns take a fifth of an article's line.
    assert sum(map(float, columns[0])) < 0.8
    assert (latex.count("33.44"), latex.count(r"\label"), latex.count("Continued")) == (50, 1, 1)


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        ("χ²", r"$\chi ^{2}$"),
        ("log₁₀ M₁", r"$\log_{\mathrm{10}}\,M_{\mathrm{1}}$"),
        ("20 ≤ λ < 28", r"$20 \leq \lambda < 28$"),
        ("ln M200m of z1_r2", r"$\ln\,M_{\mathrm{200m}}$ of z1\_r2"),
        ("2.09e+14", r"$2.09\times10^{14}$"),
        ("p < 1e-6", r"$p < 1\times10^{-6}$"),
        ("a mean (of Δ) in DR8", r"a mean (of $\Delta$) in DR8"),
    ],
)
def test_each_formula_is_set_whole(text, latex):
    assert to_latex(text) == latex


def test_every_symbol_is_ascii_that_matplotlib_can_set():
    for each in PARAMETERS.values():
        assert to_latex(each.symbol).isascii()
        MathTextParser("path").parse(to_mathtext(each.symbol))


@pytest.mark.parametrize(
    ("centre", "width", "role"),
    [
        (0.5, 0.05, ""),
        (0.85, 0.05, ""),
        (0.95, 0.05, AT_EDGE),
        (-0.3, 0.2, AT_EDGE),
        (0.5, 9, BY_PRIOR),
    ],
)
def test_the_role_of_a_flat_prior(centre, width, role):
    weights = norm.pdf(LEVELS, centre, width)
    assert prior_role(Prior(0, 1, LEVELS, ""), LEVELS, weights / weights.sum()) == role


def test_the_band_is_the_spread_of_the_samples_masses():
    samples = np.random.default_rng(1).normal(size=(500, 3)) @ [[1, 1, 0], [0, 2, 1], [0, 0, 3]]
    each = samples @ [1, np.log(80 / 35), np.log(1.4 / 1.25)]
    found = power_law(samples.mean(0), np.cov(samples.T, ddof=0), (35, 0.25))(80.0, 0.4)
    assert (found.ln_mass, found.error) == pytest.approx((each.mean(), each.std()))


@pytest.mark.parametrize("peak", [-1.5, 0, 1, 4])
def test_the_peak_beyond_a_cut_follows_from_the_mean_distance_to_it(peak):
    assert beyond_edge(truncnorm(peak, np.inf).mean() - peak) == pytest.approx(peak, abs=0.01)


PLANCK, OTHER = Assumed(0.3089, 0.816, 0.6774, 3.064), Assumed(0.3, 0.8, 0.7, 3.0)


def named(origin):
    data = read_datavector(shipped_root() / "data/sdss_dr8_ngc.fits")
    return replace(data, origin=origin, config="")


def test_each_catalogue_gets_its_own_published_masses():
    simet, baxter = published_relations(named("SDSS redMaPPer"), PLANCK)
    pivot = np.array(35.0), np.array(0.25)
    # Both as Baxter et al. (2016) quote them.
    assert simet.at(*pivot).ln_mass / np.log(10) == pytest.approx(14.43, abs=0.01)
    assert baxter.at(*pivot).ln_mass == pytest.approx(33.66, abs=0.001)
    [des] = published_relations(named("redmapper_y1a1_public_v6.4_catalog.fits.gz"), OTHER)
    found = des.at(np.array(40.0), np.array(0.35))
    assert np.exp(found.ln_mass) == pytest.approx(3.081e14, rel=1e-3)
    assert found.error == pytest.approx(0.05, abs=0.002)
    assert not published_relations(named("ACT DR5 over SDSS"), OTHER)
    assert not is_catalogue(named("LSST Y10 redMaPPer"), "redmapper y1")


@pytest.mark.parametrize(("name", "table"), [("SDSS", "sdss"), ("Y1", "des_y1")])
def test_a_lensing_mass_moves_with_omega_m_as_its_own_stacks_do(name, table):
    stacks = read_lensing(shipped_root() / f"data/{table}_lensing.csv")
    usual, low = (
        published_relations(named(f"{name} redMaPPer"), OTHER._replace(omega_m=x))[0].mean[0]
        for x in (0.3, 0.22)
    )
    assert low - usual == pytest.approx(np.log(10) * stacks.slope.mean() * -0.08, abs=0.002)


def test_baxters_mass_follows_the_papers_equation_39():
    moved = Assumed(0.3089 * 1.02, 0.8, 0.6774 * 0.99, 3.064 + np.log(1.03))
    usual, found = (published_relations(named("SDSS redMaPPer"), x)[1] for x in (PLANCK, moved))
    expected = 2.9 * 0.02 + 1.0 * 0.03 - 1.8 * 0.01
    assert found.mean[0] - usual.mean[0] == pytest.approx(expected, abs=0.001)


def test_a_user_can_add_a_published_relation(workspace):
    table = workspace / "data/published_relations.csv"
    table.write_text(table.read_text() + '"Me, You (2030)",X-ray,act dr5,7e14,7e13,3,1,0,0.5,0,0\n')
    act = named("ACT DR5")
    assert not published_relations(act, OTHER)  # Its pivot of 35 shows another unit.
    [mine] = published_relations(replace(act, proxy=replace(act.proxy, pivot=3.0)), OTHER)
    assert mine.source == "Me, You (2030)"
    assert np.exp(mine.at(np.array(6.0), np.array(0.1)).ln_mass) == pytest.approx(2e15)
    table.write_text(table.read_text().replace(",7e14", ",14.8"))
    with pytest.raises(InputError, match="not in Msun/h"):
        published_relations(named("ACT DR5"), OTHER)


def test_regions_of_equal_density_pass_whatever_their_areas():
    rng, edges = np.random.default_rng(2), np.arange(401.0)
    a, b = (Abundance("r", 0, area, edges, rng.poisson(60 * area, 400) * 1.0) for area in (1, 0.3))
    test = abundance_test(a, b)
    assert test.dof == 400
    assert test.chi2 == pytest.approx(chi2_contingency([a.counts, b.counts]).statistic, rel=0.02)
