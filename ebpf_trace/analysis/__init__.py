"""Pure functions from profiles to findings."""
