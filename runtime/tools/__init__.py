"""Aids for looking at a search and checking a model."""
