import pytest

from clustercal.errors import InputError
from tests.pipelines import SHORT, run


@pytest.mark.usefixtures("workspace")
def test_a_parameter_given_as_an_option_of_its_module_is_sent_to_the_values():
    with pytest.raises(InputError, match=r"beta is a parameter.* with -v, not -p"):
        run(SHORT | {"mass_richness.beta": 0})
