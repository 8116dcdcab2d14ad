"""Data sets: finding, checking, splitting and feeding patients, and generating phantoms."""
