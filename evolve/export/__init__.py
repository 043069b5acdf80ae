"""The ways out of a run, with one file for each form."""
