name: fast_camb
version: 0.3.0
purpose: Distances, growth and spectra from the surrogate
url: ''
interface: clustercal_fast_camb.py
attribution:
- The clustercal developers
rules: BSD 3-clause licence
cite: []
assumptions:
- Flat space, and the Halofit of Takahashi et al. (2012)
explanation: Stands in for the standard library's consistency and camb, but for the CMB.
params:
  zmax:
    meaning: The greatest redshift of the tables, from 0.5 to 5
    type: real
    default: 3.0
  spectra:
    meaning: Write growth and P(k) too, which BAO and supernovae do not need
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
outputs:
  cosmological_parameters:
    s_8:
      meaning: With sigma_8, a_s, hubble, omega_c, ombh2 and the like, where the block lacks them
      type: real
  distances:
    d_m:
      meaning: In Mpc, at `z`; with a, h, d_c, d_a, d_l, d_v, mu, rs_dv and f_ap
      type: real 1d
    rs_zdrag:
      meaning: The sound horizon at the drag epoch, in Mpc; also as rdrag, and with zdrag
      type: real
  growth_parameters:
    d_z:
      meaning: The growth on the largest scales, at `z`; with a, f_z, sigma_8 and fsigma_8
      type: real 1d
  matter_power_lin:
    p_k:
      meaning: In (Mpc/h)^3, at `z` and `k_h` up to 500; likewise matter_power_nl and cdm_baryon_power_lin
      type: real 2d
