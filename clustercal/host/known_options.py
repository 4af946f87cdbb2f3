"""The options that CosmoSIS reads, which it lists nowhere. A test holds them to its source."""

COSMOSIS_OPTIONS = {
    "runtime": "sampler root resume verbosity output pre_script post_script pool_stdout "
    "import_samplers global",
    "pipeline": "modules values priors likelihoods extra_output debug timing quiet shortcut "
    "fast_slow first_fast_module failure_log",
    "output": "filename format delimiter lock privacy blinding-header verbosity",
}
OF_ALL_SAMPLERS = "covmat covmat_scale start_input start_method"
SAMPLER_OPTIONS = {
    "apriori": "nsample save",
    "dynesty": "bound dlogz max_call min_eff min_ncall mode nlive parallel_prior print_progress "
    "queue_size sample update_interval",
    "emcee": "a effective_samples nsteps random_start samples seed start_points walkers",
    "fisher": "method step_count step_size step_size_max step_size_min use_numdifftools",
    "grid": "allow_large nsample_dimension nstep save",
    "maxlike": "max_posterior maxiter method nsteps output_block output_covmat output_ini "
    "reiterations repeats tolerance",
    "metropolis": "cobaya covmat_sample_start drag exponential_probability nsteps oversampling "
    "random_start rconverge samples save_during_tuning tuning_end tuning_frequency "
    "tuning_grace",
    "multinest": "cluster_dimensions constant_efficiency efficiency feedback ins live_points "
    "log_zero max_iterations max_modes mode_separation mode_ztolerance "
    "multinest_outfile_root random_seed resume tolerance update_interval "
    "wrapped_params",
    "nautilus": "discard_exploration enlarge_per_dim f_live n_batch n_eff n_like_max n_live "
    "n_networks n_points_min n_shell n_update resume seed split_threshold verbose",
    "polychord": "base_dir boost_posteriors cluster_posteriors compression_factor "
    "equally_weighted_posteriors fast_fraction feedback live_points log_zero "
    "max_iterations nprior num_repeats polychord_outfile_root random_seed resume "
    "tolerance weighted_posteriors",
    "test": "analyze_fast_slow fatal_errors graph print_log save_dir",
    "zeus": "maxiter maxsteps moves nsteps patience random_start samples start_points "
    "tolerance tune verbose walkers",
}
