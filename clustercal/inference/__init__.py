"""The posterior and its stages, and how it is maximised and sampled. It needs no CosmoSIS."""
