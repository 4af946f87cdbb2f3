"""Everything that knows CosmoSIS: stages, guards and patches."""
