"""How the observed clusters relate to halos: richness and mass, either way round."""
