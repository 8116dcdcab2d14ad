"""Image analysis without a network: intensity, body, field of view and registration."""
