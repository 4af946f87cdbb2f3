"""The constants that are judgements, and that move a result.

Nothing derives these numbers: another careful person would have chosen a little differently. Each
has its unit, its reason and, on a line that starts "Moves:", what another plausible value does to
the result. `scripts/vary_judgements.py` measures those shifts. Grid spacings, sizes of buffers
and published coefficients are no judgements, and stay beside the code that uses them.

The shifts are in ln M, the logarithm of the mean mass at the pivot, at the peak of the default fit.
Compare them with each case's own error:

    SDSS                  0.132   DR8 redMaPPer, by measurement/sdss_dr8.ini
    SDSS without spectra  0.156   its photo-zs alone
    SDSS with sigma_z     0.188   those, with one number in place of the catalogue's errors
    SDSS w(theta)         0.285   w(theta) in place of xi(R, pi)
    ACT                   0.232   DR5, by measurement/act_dr5.ini, in the footprint that it shows

A constant that does nothing in its case, such as a limit that is not reached, may still matter for
another survey. The priors, which are judgements too, are in `values/` and `priors/`.
"""

# The footprint and its area

DISC_GAP_RARITY = 8.0
"""An empty disc is a gap in the survey if the whole survey holds so large a void with a
probability below exp(-this). Smaller discs are kept as real voids.

Moves: at 6, ln M of ACT by -0.005."""

STRIP_GAP_RARITY = 11.0
"""The same for an empty strip. It is higher, since strips are tried in many more ways.

Moves: at 14, ln M of ACT by under 0.001."""

# Bins and completeness

INCOMPLETE_SHARE = 0.05
"""A sample is incomplete, and its counts are not fitted, if cuts remove more than this share of its
clusters. Losing so many moves ln M from the counts by about 0.02.

Moves: no fitted number. It decides whether counts may be fitted."""

COMPLETE_ABOVE_MEDIAN = {"optical": 1.2, "gas": 1.5}
"""A catalogue with a soft limit is taken as complete from this factor above its median observable.
With a scatter of 0.2 and counts that fall as observable^-3, 90% of clusters are found there. An SZ
or X-ray survey's depth varies too: ACT DR5 is 90% complete from 1.5 (Hilton et al. 2021).

Moves: no fitted number. It decides whether counts may be fitted."""

NZ_HIGHEST_ORDER = 10
"""The highest order of the polynomial that smooths ln n(z) in a slice. A higher one would follow
real structures along the line of sight, and so take them out of the clustering.

Moves: at 5, ln M of SDSS by under 0.001."""

# Redshift errors

CATALOGUE_SCALE_ERROR = 0.1
"""The uncertainty, in ln, of a catalogue's own photo-z errors in a fit of w(theta). Spectra show
those of SDSS redMaPPer to be that good."""

UNCHECKED_SCALE_ERROR = 0.2
"""The same in a fit of xi(R, pi) with no spectra, whose pairs must be free to overrule them.

Moves: at 0.1, ln M of SDSS without spectra by +0.025, and its error by -5%."""

GUESSED_SCALE_ERROR = 0.3
"""The same where the errors are one number from the config.

Moves: at 0.15, ln M of SDSS with sigma_z by +0.039, and its error by -3%."""

LEAST_SCALE_ERROR = 0.05
"""The least that spectra can make it, since clusters without one need not be quite like the
rest.

Moves: at 0.1, ln M of SDSS by -0.009, and its error by +2%."""

USUAL_PHOTOZ_TAIL = 0.1, 2.0
"""With no spectra, the share of photo-z errors in a second Gaussian, and its width in stated
errors. They are those of SDSS redMaPPer.

Moves: at (0.05, 3.0), ln M of SDSS without spectra by +0.014."""

USUAL_PHOTOZ_CORRELATION = 0.09
"""With no spectra, the correlation of the photo-z errors of neighbours. It is SDSS redMaPPer's."""

DISCORDANT_SIGMAS = 4.0
"""A cluster is left out of xi(R, pi) if its z_spec and photo-z differ by more than this many widths
of the errors' core. In SDSS redMaPPer 1% do.

Moves: at 3, ln M of SDSS by +0.021."""

CLIPPED_SIGMAS = 3.0
"""Differences between z_spec and photo-z count in full up to this many widths of the errors' core,
when the errors' offset and trends are fitted. Outliers would otherwise set those.

Moves: at 4, ln M of SDSS by +0.006."""

CLOSE_PAIR_DEPTH = 70.0
"""Comoving Mpc. Clusters correlate within about this along the line of sight, so the redshift
errors of a pair are averaged over a Gaussian of this width in their separation.

Moves: at 40, ln M of SDSS by under 0.001."""

# Scales and rows that are fitted

MASK_SHARE_OF_WTHETA = 0.1
"""The largest share of w(theta) that holes in a footprint may add, before a fit of w(theta) or of
counts in cells is refused. Such a share raises the mass by about as much.

Moves: no fitted number. It decides whether a fit is refused."""

VALIDATED_R = 6.0
"""Comoving Mpc/h. xi(R, pi) is fitted from this transverse separation. Within it, the model fails
on N-body halos.

Moves: at 9, ln M of SDSS by -0.042, and its error by +8%."""

VALIDATED_GALAXY_R = 6.0
"""The same for rows with galaxies; see docs/results.md.

Moves: not measured: none of the cases has galaxies."""

SMALLEST_SEPARATION = 5.0
"""Physical Mpc/h at a slice's near edge. w(theta) is fitted from here, as by Baxter et al. (2016),
section 4.1.

Moves: at 7, ln M of SDSS w(theta) by +0.049, and its error by -2%."""

CORE_SEPARATION = 4.0
"""Comoving Mpc. Closer than this, matter correlates within single halos and clusters cannot follow
it. The analytic covariance holds w constant there, and fits leave such rows out.

Moves: at 6, ln M of SDSS by under 0.001."""

FEWEST_PAIRS_KEPT = 0.5
"""Fits leave out the angles at which a survey's edges leave a smaller share of its pairs, since the
analytic covariance does not hold there.

Moves: at 0.7, ln M of SDSS w(theta) by under 0.001."""

PI_EDGES_WITH_SPECTRA = (5, 10, 20)
"""Comoving Mpc/h: the further edges in pi for an optical catalogue with many spectra. The tidal
term and the centres' velocities show within these.

Moves: at (10, 20), ln M of SDSS by +0.006."""

FEWEST_PAIRS_IN_A_ROW = 20.0
"""Rows of xi(R, pi) are merged until each expects so many pairs, so that its Poisson error is
nearly Gaussian.

Moves: at 40, ln M of SDSS by +0.006."""

# The covariance

XI_RANDOMS_PER_CLUSTER = 40
"""The randoms that xi(R, pi) uses for each cluster. They add 1 / 40 to the shot noise. Any change
to the randoms draws that noise again.

Moves: at 60, ln M of SDSS by -0.010."""

HIERARCHICAL_Q = 0.5
"""The clusters' three-point function over the sum of products of their two-point functions, as
found for N-body halos. It raises a row's sample variance by (1 + Q xi)^2.

Moves: at 1, ln M of SDSS by +0.018, and its error by +5%."""

NOISE_LEVEL_WIDTH = 0.05
"""The prior width of the factor by which the patches may raise the noise of w(theta). Mocks need 2%
more than the analytic covariance, and N-body halos none.

Moves: at 0.15, ln M of SDSS w(theta) by under 0.001."""

MASK_ERROR = 0.1
"""The prior width of the angular correlation m(theta) that errors in the mask add to xi(R, pi).
Holes in a tenth of the sky give this much.

Moves: at 0.2, ln M of SDSS by +0.002."""

MASK_SMOOTHNESS = 1.5
"""The range in ln(theta) over which that m may change: a factor of 4.5 in angle.

Moves: at 0.75, ln M of SDSS by +0.004."""

MASK_SHARE_BY_SLICE = 0.05
"""The part of `MASK_ERROR` by which m may differ for each two slices. It stands for errors in
depth, and for the integral constraint, which is of order 1e-3.

Moves: at 0.2, ln M of SDSS by -0.002."""

NATURAL_DEPTH_SCATTER = 0.03
"""The differences in m between samples that the longest modes and the selection's wings can make by
themselves. Only larger ones are put down to an uneven depth, and corrected.

Moves: at 0.015, ln M of SDSS by under 0.001."""

# Priors

MEASURED_SHAPES = 4.5
"""The m of the prior g^(m + 2) on the amplitude g of xi(R, pi): the number of parameters that the
data measure beside it. The slopes with richness and redshift, the boost, and in part its depth
and trends give about 3.5. One more allows for the covariance, which is fitted to the same data
and so favours low rows a little. It was set on mocks, each fitted with its noise of both signs.

Moves: at 3.5, ln M of SDSS by -0.003."""

SHAPES_FROM_SPECTRA = 1.7
"""What that m gains if all clusters have spectra and the tidal term is free. They measure it, and
in part the infall and the centres' velocities. This is the sum of 1 - (error / prior width)^2 over
those three, on mocks like SDSS.

Moves: at 0, ln M of SDSS by -0.003."""

WEAK_SIGNAL = 10.0
"""That prior is an expansion in noise over signal, so it fades out below this (S / N)^2.

Moves: at 20, ln M of ACT by -0.024."""

BOOST_PRIOR = (0.25, 0.15)
"""The mean and width of the Gaussian prior on the selection boost in a fit of w(theta) alone,
which cannot measure it.

Moves: at (0.15, 0.15), ln M of SDSS w(theta) by +0.169, and its error by +2%."""
