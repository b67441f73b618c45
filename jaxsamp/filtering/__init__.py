"""State-space models, and the particle filter."""
