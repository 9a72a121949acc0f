"""Stacks of blocks, whole models and their loss."""
