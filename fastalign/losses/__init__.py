"""The public losses: each checks its arguments, gets log-probs and applies an objective."""
