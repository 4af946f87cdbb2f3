name: lensing_like
version: 0.3.0
purpose: Likelihood of mean masses from weak lensing
url: ''
interface: clustercal_lensing_like.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite:
- Simet et al. 2017 and Costanzi et al. 2019, for data/sdss_lensing.csv
assumptions:
- Errors are Gaussian in log M
- Selection does not bias the lensing masses
explanation: Compares the model's mean masses with the table in [clustercal] lensing_file, allowing for
  errors that its rows share and for the change of its masses with Omega_m.
params:
  catalogue:
    meaning: A word that the data vector's origin or config must hold, unless both it and the table record
      their catalogue's richest cluster
    type: str
    default: ''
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
  cluster_mass:
    lensing:
      meaning: From the richness_mass module
      type: real 1d
outputs:
  likelihoods:
    lensing_like:
      meaning: ln L, up to a constant
      type: real
  data_vector:
    lensing_theory:
      meaning: log10 of the mean mass in Msun/h, as measured at the table's Omega_m
      type: real 1d
    lensing_chi2:
      meaning: Chi-squared
      type: real
    lensing_data:
      meaning: The data; test and fisher samplers only
      type: real 1d
    lensing_inverse_covariance:
      meaning: Test and fisher samplers only
      type: real 2d
    lensing_kept:
      meaning: 1 for each row that is fitted, and otherwise 0
      type: real 1d
