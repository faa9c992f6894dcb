"""The profile value, its histograms, merging and the file format."""
