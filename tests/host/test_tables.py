import pytest

from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.errors import InputError
from clustercal.inference.block import require_consistent

STATED = {"sigma_8": 0.9, "w": -0.8, "wa": -0.6}


@pytest.mark.parametrize(
    ("wrong", "message"), [({"sigma_8": 0.909}, "sigma_8 and that"), ({"w": -0.85}, "distances/h")]
)
def test_tables_pass_only_with_the_parameters_that_made_them(wrong, message):
    tables = stored_universe(Cosmology(**STATED), 1.0, total_matter=True)
    require_consistent(tables, None, STATED)
    with pytest.raises(InputError, match=message):
        require_consistent(tables, None, STATED | wrong)
