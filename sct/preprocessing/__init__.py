"""From a scan as it was stored to slices as a network sees them, and back."""
