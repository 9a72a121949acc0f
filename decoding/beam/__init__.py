"""Beam search: its candidates, its rules and its choice."""
