"""The networks, on (N, H, W, C) images."""
