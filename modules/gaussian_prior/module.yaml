name: gaussian_prior
version: 0.3.0
purpose: A correlated Gaussian prior
url: ''
interface: clustercal_gaussian_prior.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite: []
assumptions:
- The other analysis is Gaussian in these parameters, and independent of the clusters
explanation: A correlated Gaussian prior, from a table or from another chain.
params:
  table:
    meaning: Columns parameter, mean and sd, then any correlations
    type: str
    default: ''
  chain:
    meaning: Or one file of a chain from CosmoSIS, CosmoMC, Cobaya or MontePython
    type: str
    default: ''
  parameters:
    meaning: Those to take, as section.name or a cosmological name; by default all in a table
    type: real 1d
    default: []
inputs:
  any_section:
    any_name:
      meaning: Each parameter of the prior
      type: real
outputs:
  likelihoods:
    gaussian_prior_like:
      meaning: Log of the prior, less a constant
      type: real
  data_vector:
    gaussian_prior_theory:
      meaning: The parameters' values
      type: real 1d
    gaussian_prior_chi2:
      meaning: Their chi-squared
      type: real
    gaussian_prior_data:
      meaning: The prior's mean
      type: real 1d
    gaussian_prior_inverse_covariance:
      meaning: Its inverse covariance
      type: real 2d
