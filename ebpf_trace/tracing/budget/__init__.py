"""The slowdown budget: which functions each job has sampled, and what is estimated from the samples."""
