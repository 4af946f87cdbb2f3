name: clustering_like
version: 0.3.0
purpose: Likelihood of the clusters' correlation along and across the line of sight
url: ''
interface: clustercal_clustering_like.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite:
- Takahashi et al. 2012 (Halofit)
- Nishimichi et al. 2019 (Dark Emulator)
assumptions:
- Linear (Kaiser) redshift-space distortions
- The finder's kernel in depth is a parabola
- The covariance does not depend on the parameters
explanation: Fits xi(R, pi) for the halos' core and the wings from selection, and marginalises over errors
  in the mask. Rows with few pairs are merged. A data vector with only w(theta) gets a prior on the boost.
params:
  rsd:
    meaning: Include redshift-space distortions
    type: bool
    default: true
  scale_dependence:
    meaning: Include what N-body halos show beyond linear order, in bias, infall and selection
    type: bool
    default: true
  r_min:
    meaning: 'Smallest transverse separation, in comoving Mpc/h: one, or one for each sample. A pair of
      samples takes the stricter cut, so inf leaves a sample out'
    type: real 1d
    default:
    - 6.0
  galaxy_r_min:
    meaning: The same for rows with galaxies, if larger
    type: real
    default: 6.0
  r_max:
    meaning: Largest transverse separation, likewise
    type: real 1d
    default:
    - .inf
  pi_max:
    meaning: Largest along the line of sight, likewise
    type: real 1d
    default:
    - .inf
  mask_error:
    meaning: Prior width of the correlation that a wrong mask adds; 0 trusts the mask
    type: real
    default: 0.1
  amplitude_prior:
    meaning: Offset the pull of flat priors on the amplitude of xi(R, pi), as Jeffreys's prior does
    type: bool
    default: true
  covariance:
    meaning: analytic (the default) or jackknife
    type: str
    default: null
  correction:
    meaning: 'For the jackknife''s noise: hartlap (the default), sellentin, percival or none. Setting
      it selects the jackknife'
    type: str
    default: null
  theta_min:
    meaning: In arcmin; one value, or one per slice. Unset, it is 5 physical Mpc/h
    type: real 1d
    default: []
  theta_max:
    meaning: In arcmin; one value, or one per slice
    type: real 1d
    default:
    - .inf
  cut_pairs:
    meaning: Pairs of samples to leave out, such as 1,1 1,2
    type: str
    default: ''
  statistic:
    meaning: line_of_sight or wtheta; auto takes the first where the data vector has it
    type: str
    default: auto
  boost_prior:
    meaning: 'With w(theta) alone: the mean and width of a Gaussian prior on the boost'
    type: real 1d
    default:
    - 0.25
    - 0.15
inputs:
  cosmological_parameters:
    omega_m:
      meaning: Matter density, neutrinos included
      type: real
    h0:
      meaning: Hubble constant over 100 km/s/Mpc
      type: real
    omega_b:
      meaning: Baryon density
      type: real
    n_s:
      meaning: Spectral index
      type: real
    a_s:
      meaning: Scalar amplitude at 0.05/Mpc; or give sigma_8
      type: real
    sigma_8:
      meaning: Amplitude of all matter today; or give a_s
      type: real
    mnu:
      meaning: 'Sum of the neutrinos'' masses, in eV (optional: 0.06)'
      type: real
    w:
      meaning: 'Dark energy''s equation of state today (optional: -1)'
      type: real
    wa:
      meaning: 'Its slope with 1 - a (optional: 0)'
      type: real
    nnu:
      meaning: 'Effective number of neutrinos (optional: 3.044)'
      type: real
    tau:
      meaning: 'Optical depth, which has no effect here (optional: 0.066)'
      type: real
    omega_k:
      meaning: 'Curvature, which must be 0 (optional: 0)'
      type: real
    num_massive_neutrinos:
      meaning: 'How many share mnu equally: 1, 2 or 3 (optional: 1)'
      type: real
  selection_bias:
    boost:
      meaning: 'Fraction that selection adds to the bias of long modes, at the pivot (optional: 0)'
      type: real
    depth:
      meaning: 'Half-length of the finder''s kernel, in comoving Mpc/h (optional: 180)'
      type: real
    richness_slope:
      meaning: 'Power of richness in the boost (optional: 0)'
      type: real
    z_slope:
      meaning: 'Power of 1 + z in the boost (optional: 0)'
      type: real
    depth_z_slope:
      meaning: 'Power of 1 + z in the depth (optional: 0)'
      type: real
    tidal:
      meaning: 'Response to the tide along the line of sight, at the pivot; negative if the finder favours
        halos that are stretched along it (optional: 0)'
      type: real
    tidal_richness_slope:
      meaning: 'Power of richness in that response (optional: 0)'
      type: real
    coupling:
      meaning: 'Rise of the correlation per unit of the overdensity that selection adds; from N-body cones
        (optional: 2.7)'
      type: real
    centre_bias:
      meaning: 'What wrong centres add to ln b of the clusters that are placed by spectra, per unit boost
        (optional: 0)'
      type: real
    local_richness_slope:
      meaning: 'Slope with ln(richness) of what selection adds to ln b on all scales, per unit boost (optional:
        0)'
      type: real
    local_z_slope:
      meaning: 'The same with ln(1 + z) (optional: 0)'
      type: real
    centre_velocity:
      meaning: 'rms velocity of the galaxies that are taken for centres, relative to their halos, in km/s
        (optional: 300)'
      type: real
    unclustered:
      meaning: 'Share of entries that do not cluster: false clusters, and photo-z outliers (optional:
        0)'
      type: real
    percolation:
      meaning: 'Fraction of bias lost per unit boost, as neighbours share galaxies; from N-body cones
        (optional: 0.135)'
      type: real
  halo_bias:
    small_scale:
      meaning: 'Fractional error of the halos'' correlation at 8 Mpc/h, which falls as 1 / r^2 (optional:
        0)'
      type: real
    infall:
      meaning: 'Rise of the halos'' pairwise infall per unit of their correlation; from N-body halos (optional:
        0.365)'
      type: real
  photoz:
    pull:
      meaning: 'Shift of a photo-z towards the matter in the finder''s kernel, over its first moment (optional:
        0)'
      type: real
    scatter_scale:
      meaning: 'Factor on every photo-z error (optional: 1)'
      type: real
  galaxies:
    dispersion:
      meaning: 'Random velocity of a galaxy along the line of sight, in km/s (optional: 300)'
      type: real
    correlation:
      meaning: 'Correlation coefficient of clusters and galaxies on large scales (optional: 1)'
      type: real
    small_scale:
      meaning: 'As [halo_bias] small_scale, for two galaxies (optional: 0)'
      type: real
    cross_small_scale:
      meaning: 'The same for a cluster and a galaxy, beyond the mean of those two errors (optional: 0)'
      type: real
    magnification:
      meaning: 'The galaxies'' contrast per unit of lensing convergence, 5 s - 2 (optional: 0)'
      type: real
    cluster_magnification:
      meaning: 'That of the clusters, in data that have galaxies (optional: -2)'
      type: real
    scatter_scale:
      meaning: 'Factor on the galaxies'' photo-z errors, if any (optional: 1)'
      type: real
    b_zI:
      meaning: Bias of the galaxies in slice I, from 1
      type: real
  cluster_bias:
    bias:
      meaning: From any bias module
      type: real 1d
outputs:
  likelihoods:
    line_of_sight_like:
      meaning: ln L of xi(R, pi), up to a constant
      type: real
    wtheta_like:
      meaning: The same for w(theta), if that is fitted instead
      type: real
    galaxy_wtheta_like:
      meaning: The same, if the data have galaxies
      type: real
    photoz_like:
      meaning: What the data vector knows of scatter_scale, if that is varied
      type: real
    galaxy_photoz_like:
      meaning: With w(theta), the same for the galaxies
      type: real
    boost_prior_like:
      meaning: With w(theta), the prior on the boost
      type: real
  data_vector:
    line_of_sight_marginalised:
      meaning: The degrees of freedom that the mask term takes; test and fisher samplers only
      type: real
    line_of_sight_kept:
      meaning: 1 for each row that the cuts keep; test and fisher samplers only
      type: real 1d
