"""A program as text: its knobs, its markers, edits to it, and the techniques that it uses."""
