name: statistic_like
version: 0.3.0
purpose: Gaussian likelihood of a statistic of your own
url: ''
interface: clustercal_statistic_like.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite: []
assumptions:
- The statistic is independent of all others that the pipeline fits
- The covariance does not depend on the parameters
explanation: Loads a subclass of Statistic, and compares its prediction with its `observed` rows and their
  `covariance`. Any other option in the section goes to the statistic. The likelihood has the statistic's
  `name`. List it after the module of the relation. Of several surveys it describes the first.
params:
  statistic:
    meaning: Your subclass of Statistic, as my.py:name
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
  cluster_bias:
    bias:
      meaning: From any bias module
      type: real 1d
outputs:
  likelihoods:
    NAME_like:
      meaning: ln L, up to a constant
      type: real
