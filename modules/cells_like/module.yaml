name: cells_like
version: 0.3.0
purpose: Likelihood of the counts of clusters in cells, given each sample's total
url: ''
interface: clustercal_cells_like.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite:
- Wu, Rozo & Wechsler 2008
assumptions:
- Counts are Poisson draws from a density of free skewness, which the richness bins of a slice share
- Bias is linear
explanation: The variance of a sample in a cell is its w(theta), averaged over the pairs of randoms in
  such cells. The totals and the area are left to counts_like. It measures the same pairs as wtheta_like,
  so use one of the two. docs/joint.md has the method.
params:
  photoz:
    meaning: Include photo-z scatter
    type: bool
    default: true
  rsd:
    meaning: Include redshift-space distortions
    type: bool
    default: true
  scale_dependence:
    meaning: Include the scale dependence of halo bias
    type: bool
    default: false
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
  cells:
    skewness:
      meaning: Reduced skewness of a cell's density; 3 is log-normal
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
  photoz:
    pull:
      meaning: 'Shift of a photo-z towards the matter in the finder''s kernel, over its first moment (optional:
        0)'
      type: real
    scatter_scale:
      meaning: 'Factor on every photo-z error (optional: 1)'
      type: real
  cluster_bias:
    bias:
      meaning: From any bias module
      type: real 1d
outputs:
  likelihoods:
    cells_like:
      meaning: ln L, less that of unclustered counts
      type: real
  data_vector:
    cells_theory:
      meaning: Each sample's fractional covariance with its whole slice, beyond shot noise
      type: real 1d
    cells_chi2:
      meaning: Chi-squared of that summary; a check, which the likelihood does not use
      type: real
    cells_data:
      meaning: The measured summary; test and fisher samplers only
      type: real 1d
    cells_inverse_covariance:
      meaning: Test and fisher samplers only
      type: real 2d
    cells_kept:
      meaning: 1 for each sample, since cells have no cuts
      type: real 1d
