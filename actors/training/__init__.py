"""Training and adaptation as Ray Train jobs."""
