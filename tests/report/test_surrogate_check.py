from pathlib import Path

import pytest

from clustercal.report.results import load_results
from clustercal.report.verdict import findings
from tests.fitted import CHAIN


@pytest.mark.usefixtures("fitted")
def test_a_chain_whose_surrogate_missed_camb_cannot_be_quoted():
    path = Path("output/missed.txt")
    path.write_text(Path(CHAIN).read_text() + "#surrogate_chi2_error=1.4\n")
    [result] = load_results([path], {})
    path.unlink()
    assert [each.kind for each in findings(result) if "1.4 from CAMB" in each.text] == ["failure"]
