"""Sparse attention: which tiles a head keeps, and its budget."""
