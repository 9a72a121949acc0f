"""Decoding a set of examples, and scoring the outputs."""
