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

MASK_SHARE_OF_WTHETA = 0.1
"""The largest share of w(theta) that holes in a footprint may add, before a fit of w(theta) or of
counts in cells is refused. Such a share raises the mass by about as much."""

# The covariance

# Halos and lensing

# Priors that the data set, and chains

MEASURED_SHAPES = 4.5
"""The m of the prior g^(m + 2) on the amplitude g of xi(R, pi): the number of parameters that the
data measure beside it. The slopes with richness and redshift, the boost, and in part its depth
and trends give about 3.5. One more allows for the covariance, which is fitted to the same data
and so favours low rows a little. It was set on mocks, each fitted with its noise of both signs."""

BOOST_PRIOR = (0.25, 0.15)
"""The mean and width of the Gaussian prior on the selection boost in a fit of w(theta) alone,
which cannot measure it."""
