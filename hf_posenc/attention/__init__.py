"""Attention over a scheme's regions, in memory that is linear in the length."""
