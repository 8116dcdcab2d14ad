"""The work of each command on in-memory objects."""
