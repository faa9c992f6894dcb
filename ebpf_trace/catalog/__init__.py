"""What to trace: names, categories, and where an argument is."""
