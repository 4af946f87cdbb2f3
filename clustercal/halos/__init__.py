"""The abundance and bias of dark-matter halos."""
