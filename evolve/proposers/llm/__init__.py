"""Asks a model at an OpenAI-compatible endpoint for new programs."""
