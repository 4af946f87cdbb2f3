"""Files of each released format must open whole. Never remake those in frozen/."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from numpy.testing import assert_allclose
from scipy.sparse import csr_array

from clustercal import read_chains, read_datavector, write_datavector
from clustercal.host.chains import chain_posterior

FROZEN = Path(__file__).with_name("frozen")


def numbers(hdu):
    if hdu.is_image:
        return {"image": hdu.data}
    columns = {
        name: np.concatenate([np.ravel(row) for row in hdu.data[name]])
        for name in hdu.columns.names
    }
    for name in [each for each in columns if f"{each}_INDPTR" in columns]:
        parts = [columns[name + suffix] for suffix in ("", "_INDICES", "_INDPTR")]
        columns[name] = csr_array(tuple(parts), (len(parts[2]) - 1,) * 2).toarray().ravel()
    return {name: values for name, values in columns.items() if values.dtype.kind in "fiu"}


def assert_written_again(path, folder, moved, data=None):
    write_datavector(folder / "again.fits", data or read_datavector(path))
    with fits.open(path) as old, fits.open(folder / "again.fits") as new:
        for hdu in old[1:]:
            again = numbers(new[moved.get(hdu.name, hdu.name)])
            for name, values in numbers(hdu).items():
                assert_allclose(again[name], values, 1e-9, 1e-12, err_msg=name)


def test_a_version_1_data_vector_loses_nothing_in_being_read(tmp_path):
    data = read_datavector(FROZEN / "wtheta_v1.fits")
    assert [sample.count for sample in data.samples] == [554, 376, 741, 540]
    assert data.truth["mass_richness--ln_a"] == 33.15
    assert "[condition_test]" in data.config
    moved = {"COVMAT": "JACKKNIFE_COVMAT", "ANALYTIC_COVMAT": "COVMAT"}
    assert_written_again(FROZEN / "wtheta_v1.fits", tmp_path, moved)


def test_a_version_2_data_vector_loses_nothing_in_being_read(tmp_path):
    data = read_datavector(FROZEN / "wtheta_v2.fits")
    assert [sample.count for sample in data.samples] == [89, 55, 99, 84]
    assert (data.wtheta.rough.sum(), data.wtheta.jackknife.patches) == (6, 100)
    assert (data.line_of_sight.error > 0).all()
    assert_written_again(FROZEN / "wtheta_v2.fits", tmp_path, {})


def test_a_version_2_sacc_file_opens_whole(tmp_path):
    """It holds wtheta_v2.fits and one lensing stack, with only w(theta) and counts as points."""
    data = read_datavector(FROZEN / "wtheta_v2.sacc")
    assert data.profiles.delta_sigma.tolist() == [50, 20]
    assert data.profiles.stacks[0].boost.value.tolist() == [1.2, 1.1]
    assert_written_again(FROZEN / "wtheta_v2.fits", tmp_path, {}, data)


@pytest.mark.parametrize("name", ["survey_v3.fits", "survey_v3.sacc"])
def test_a_version_3_data_vector_loses_nothing_in_being_read(name, tmp_path):
    """A mock with spectra, galaxies, stacked shears and a statistic of a user's own."""
    data = read_datavector(FROZEN / name)
    assert [tracer.count for tracer in data.tracers] == [161, 103, 194, 105, 1205, 1635]
    assert (len(data.line_of_sight.rows.xi), data.line_of_sight.redshifts.spectra) == (126, 455)
    assert (len(data.profiles.delta_sigma), len(data.profiles.stacks)) == (8, 4)
    assert [each.name for each in data.stacked] == ["compton_y"]
    assert "z_spec = Z_SPEC" in data.survey.columns[0]
    assert fits.getval(FROZEN / "survey_v3.fits", "CLCALFMT") == 3
    assert_written_again(FROZEN / "survey_v3.fits", tmp_path, {}, data)


@pytest.mark.parametrize("version", [1, 2])
def test_a_chain_opens_and_rebuilds_its_posterior(version, tmp_path):
    [chain] = read_chains([path := FROZEN / f"chain_v{version}.txt"])
    assert int(chain.file.metadata["clustercal_chain_format"]) == version
    assert np.array_equal(chain.file.rows, np.loadtxt(path))
    assert (chain.names[0], chain.sampler) == ("mass_richness--ln_a", "emcee")
    assert np.isfinite(chain_posterior(chain.file).log_posterior(chain.samples)).all()
    # Version 2 fitted xi(R, pi) without the two terms beyond linear order that it now has.
    text = path.read_text()
    for line, term in (("## boost = -0.5", "coupling"), ("## small_scale = -0.6", "infall")):
        text = text.replace(line, f"## {term} = 0.0\n{line}")
    (copy := shutil.copytree(FROZEN, tmp_path / "frozen") / path.name).write_text(text)
    found = chain_posterior(read_chains([copy])[0].file).log_posterior(chain.samples)
    assert_allclose(found, chain.log_posterior, atol=0.1)  # CAMB's versions differ a little.
