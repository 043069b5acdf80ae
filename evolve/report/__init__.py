"""What a run found and why, for the terminal and as one HTML file. Nothing here writes to a run."""
