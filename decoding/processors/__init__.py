"""What edits a step's scores, or stops a row."""
