"""How matrices are stored and multiplied."""
