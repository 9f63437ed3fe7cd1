"""Rewrites that give ops the forms that loops run well, for any target."""
