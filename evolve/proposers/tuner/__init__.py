"""Tries other values for a program's knobs."""
