import pytest

from clustercal.counting.samples import check_size
from clustercal.errors import InputError


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((1, 4, 4), "1 jackknife patches"),
        ((10_001, 4, 4), r"10,001 jackknife patches.*10,000.*\[jackknife\] patches"),
        ((800, 41, 4), "41 samples"),
        ((800, 4, 201), "201 angular bins"),
        ((10_000, 40, 200), "jackknife values"),
    ],
)
def test_a_size_past_the_limits_is_refused(size, message):
    check_size(10_000, 20, 20)
    with pytest.raises(InputError, match=message):
        check_size(*size)
