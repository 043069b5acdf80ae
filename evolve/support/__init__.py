"""Small helpers for paths, text and threads, which any other part may use."""
