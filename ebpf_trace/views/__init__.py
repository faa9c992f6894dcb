"""Each way to show a profile."""
