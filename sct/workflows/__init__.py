"""Whole jobs, as the commands and scripts run them."""
