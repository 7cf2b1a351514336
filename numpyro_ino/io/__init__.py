"""Files: the format of saved posteriors, and readers of training data."""
