"""The constants that are judgements, and that move a result.

Nothing derives these numbers: another careful person would have chosen a little differently. Each
has its unit, its reason and, on a line that starts "Moves:", what another plausible value does to
the result. `scripts/vary_judgements.py` measures those shifts. Grid spacings, sizes of buffers
and published coefficients are no judgements, and stay beside the code that uses them.

The priors, which are judgements too, are in `values/` and `priors/`.
"""

# The footprint and its area

DISC_GAP_RARITY = 8.0
"""An empty disc is a gap in the survey if the whole survey holds so large a void with a
probability below exp(-this). Smaller discs are kept as real voids."""

STRIP_GAP_RARITY = 11.0
"""The same for an empty strip. It is higher, since strips are tried in many more ways."""

# Bins and completeness

# Redshift errors

# Scales and rows that are fitted

# The covariance

# Halos and lensing

# Priors that the data set, and chains
