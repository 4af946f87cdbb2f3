"""The largest measurement that we accept."""

from clustercal.errors import InputError

MAX_PATCHES = 10_000
MAX_SAMPLES = 40
MAX_THETA_BINS = 200
MAX_JACKKNIFE_VALUES = 50_000_000
MAX_SEPARATION_ROWS = 20_000


def check_size(n_patches: int, n_samples: int, n_theta: int) -> None:
    """Refuse a measurement that is too large, given the number of samples counted together."""
    for found, least, most, what, key in (
        (n_patches, 2, MAX_PATCHES, "jackknife patches", "[jackknife] patches"),
        (n_samples, 1, MAX_SAMPLES, "samples counted together", "the edges in [bins]"),
        (n_theta, 1, MAX_THETA_BINS, "angular bins", "[bins] n_theta"),
    ):
        if not least <= found <= most:
            raise InputError(
                f"{found:,} {what}: there must be from {least} to {most:,}. Change {key}."
            )
    n_pairs = n_samples * (n_samples + 1) // 2
    if n_patches * n_pairs * n_theta > MAX_JACKKNIFE_VALUES:
        raise InputError(
            f"{n_patches:,} patches, {n_pairs:,} pairs of samples and {n_theta} angular bins make "
            f"{n_patches * n_pairs * n_theta:,} jackknife values; the limit is "
            f"{MAX_JACKKNIFE_VALUES:,}. Lower [jackknife] patches or use fewer [bins]."
        )
