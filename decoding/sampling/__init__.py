"""Strategies whose rows never change parent: greedy search and sampling."""
