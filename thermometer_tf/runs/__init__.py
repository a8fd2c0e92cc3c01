"""A run: its settings, its directory, its checkpoints and its hardware."""
