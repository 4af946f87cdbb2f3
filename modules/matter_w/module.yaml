name: matter_w
version: 0.3.0
purpose: Angular correlation of matter through each pair of redshift windows
url: ''
interface: clustercal_matter_w.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite:
- Baxter et al. 2016, Constraining the Mass-Richness Relationship of redMaPPer Clusters with Angular Clustering
- Lewis, Challinor & Lasenby 2000 (CAMB)
- Takahashi et al. 2012 (Halofit)
assumptions:
- Flat space
- Linear (Kaiser) redshift-space distortions
- Gaussian photo-z errors
explanation: Projects the Halofit correlation function for every row of [clustercal] data_file. Distances
  and P(k) come from where [clustercal] power says, and the work is cached on the exact inputs.
params:
  limber:
    meaning: Use Limber's approximation for the density term
    type: bool
    default: false
  photoz:
    meaning: Include photo-z scatter
    type: bool
    default: true
  rsd:
    meaning: Include redshift-space distortions
    type: bool
    default: true
  bin_average:
    meaning: Average over each angular bin, rather than take its centre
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
  photoz:
    scatter_scale:
      meaning: 'Factor on every photo-z error (optional: 1)'
      type: real
outputs:
  matter_w:
    terms:
      meaning: w_dd, w_dv, w_vd and w_vv of every row, end to end; w = b_a b_b w_dd + b_a w_dv + b_b w_vd
        + w_vv
      type: real 1d
