"""Independent truth for the tests and the measuring scripts: a plain renderer, and scenes of known geometry."""
