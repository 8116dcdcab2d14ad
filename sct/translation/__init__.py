"""Training image-to-image models, and running them on volumes."""
