"""What each job can afford."""
