name: counts_like
version: 0.3.0
purpose: Likelihood of the number of clusters in each sample
url: ''
interface: clustercal_counts_like.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite:
- Hu & Kravtsov 2003
assumptions:
- Sample variance follows linear theory
- The counts are independent of w(theta)
explanation: Compares the counts of [clustercal] data_file with the model's, allowing for shot noise,
  the sample variance of the footprint and the error of the effective area. It refuses a data vector that
  has no area.
params:
  richness_min:
    meaning: Bins that start below this are left out; unset, 20 for a count of galaxies
    type: str
    default: null
  cut_samples:
    meaning: Samples to leave out, such as z1_r1 z3_r4
    type: real 1d
    default: []
  correction:
    meaning: 'Factor that corrects the counts, as for miscentring: one, or one for each sample'
    type: real 1d
    default:
    - 1.0
  unbinned:
    meaning: Use each cluster's own values, where the data vector has them
    type: bool
    default: true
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
  cluster_counts:
    density:
      meaning: From the richness_mass module
      type: real 1d
  cluster_bias:
    bias:
      meaning: From the richness_mass module
      type: real 1d
outputs:
  likelihoods:
    counts_like:
      meaning: ln L, up to a constant
      type: real
  data_vector:
    counts_theory:
      meaning: Expected counts of the samples kept
      type: real 1d
    counts_chi2:
      meaning: Chi-squared of the deviance residuals
      type: real
    counts_data:
      meaning: The data; test and fisher samplers only
      type: real 1d
    counts_inverse_covariance:
      meaning: About the observed counts; test and fisher samplers only
      type: real 2d
    counts_kept:
      meaning: 1 for each row that is fitted, and otherwise 0
      type: real 1d
