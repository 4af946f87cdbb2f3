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

INCOMPLETE_SHARE = 0.05
"""A sample is incomplete, and its counts are not fitted, if cuts remove more than this share of its
clusters. Losing so many moves ln M from the counts by about 0.02."""

COMPLETE_ABOVE_MEDIAN = {"optical": 1.2, "gas": 1.5}
"""A catalogue with a soft limit is taken as complete from this factor above its median observable.
With a scatter of 0.2 and counts that fall as observable^-3, 90% of clusters are found there. An SZ
or X-ray survey's depth varies too: ACT DR5 is 90% complete from 1.5 (Hilton et al. 2021)."""

NZ_HIGHEST_ORDER = 10
"""The highest order of the polynomial that smooths ln n(z) in a slice. A higher one would follow
real structures along the line of sight, and so take them out of the clustering."""

# Redshift errors

CATALOGUE_SCALE_ERROR = 0.1
"""The uncertainty, in ln, of a catalogue's own photo-z errors where it has no spectra. Spectra show
those of SDSS redMaPPer to be that good."""

GUESSED_SCALE_ERROR = 0.3
"""The same where the errors are one number from the config."""

LEAST_SCALE_ERROR = 0.05
"""The least that spectra can make it, since clusters without one need not be quite like the
rest."""

USUAL_PHOTOZ_TAIL = 0.1, 2.0
"""With no spectra, the share of photo-z errors in a second Gaussian, and its width in stated
errors. They are those of SDSS redMaPPer."""

DISCORDANT_SIGMAS = 4.0
"""A cluster is left out of xi(R, pi) if its z_spec and photo-z differ by more than this many widths
of the errors' core. In SDSS redMaPPer 1% do."""

CLIPPED_SIGMAS = 3.0
"""Differences between z_spec and photo-z count in full up to this many widths of the errors' core,
when the errors' offset and trends are fitted. Outliers would otherwise set those."""

CLOSE_PAIR_DEPTH = 70.0
"""Comoving Mpc. Clusters correlate within about this along the line of sight, so the redshift
errors of a pair are averaged over a Gaussian of this width in their separation."""

# Scales and rows that are fitted

MASK_SHARE_OF_WTHETA = 0.1
"""The largest share of w(theta) that holes in a footprint may add, before a fit of w(theta) or of
counts in cells is refused. Such a share raises the mass by about as much."""

VALIDATED_R = 6.0
"""Comoving Mpc/h. xi(R, pi) is fitted from this transverse separation. Within it, the model fails
on N-body halos."""

VALIDATED_GALAXY_R = 6.0
"""The same for rows with galaxies; see docs/results.md."""

SMALLEST_SEPARATION = 5.0
"""Physical Mpc/h at a slice's near edge. w(theta) is fitted from here, as by Baxter et al. (2016),
section 4.1."""

CORE_SEPARATION = 4.0
"""Comoving Mpc. Closer than this, matter correlates within single halos and clusters cannot follow
it. The analytic covariance holds w constant there, and fits leave such rows out."""

FEWEST_PAIRS_KEPT = 0.5
"""Fits leave out the angles at which a survey's edges leave a smaller share of its pairs, since the
analytic covariance does not hold there."""

PI_EDGES_WITH_SPECTRA = (5, 10, 20)
"""Comoving Mpc/h: the further edges in pi for an optical catalogue with many spectra. The tidal
term and the centres' velocities show within these."""

FEWEST_PAIRS_IN_A_ROW = 20.0
"""Rows of xi(R, pi) are merged until each expects so many pairs, so that its Poisson error is
nearly Gaussian."""

# The covariance

XI_RANDOMS_PER_CLUSTER = 40
"""The randoms that xi(R, pi) uses for each cluster. They add 1 / 40 to the shot noise. Any change
to the randoms draws that noise again."""

HIERARCHICAL_Q = 0.5
"""The clusters' three-point function over the sum of products of their two-point functions, as
found for N-body halos. It raises a row's sample variance by (1 + Q xi)^2."""

NOISE_LEVEL_WIDTH = 0.05
"""The prior width of the factor by which the patches may raise the noise of w(theta). Mocks need 2%
more than the analytic covariance, and N-body halos none."""

MASK_ERROR = 0.1
"""The prior width of the angular correlation m(theta) that errors in the mask add to xi(R, pi).
Holes in a tenth of the sky give this much."""

MASK_SMOOTHNESS = 1.5
"""The range in ln(theta) over which that m may change: a factor of 4.5 in angle."""

MASK_SHARE_BY_SLICE = 0.05
"""The part of `MASK_ERROR` by which m may differ for each two slices. It stands for errors in
depth, and for the integral constraint, which is of order 1e-3."""

NATURAL_DEPTH_SCATTER = 0.03
"""The differences in m between samples that the longest modes and the selection's wings can make by
themselves. Only larger ones are put down to an uneven depth, and corrected."""

# Priors

MEASURED_SHAPES = 4.5
"""The m of the prior g^(m + 2) on the amplitude g of xi(R, pi): the number of parameters that the
data measure beside it. The slopes with richness and redshift, the boost, and in part its depth
and trends give about 3.5. One more allows for the covariance, which is fitted to the same data
and so favours low rows a little. It was set on mocks, each fitted with its noise of both signs."""

WEAK_SIGNAL = 10.0
"""That prior is an expansion in noise over signal, so it fades out below this (S / N)^2."""

BOOST_PRIOR = (0.25, 0.15)
"""The mean and width of the Gaussian prior on the selection boost in a fit of w(theta) alone,
which cannot measure it."""
