"""How well the search spends its time."""
