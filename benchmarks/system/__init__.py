"""What evolve itself costs, and whether it lasts."""
