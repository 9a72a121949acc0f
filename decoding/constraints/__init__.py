"""What an output must be, or must contain."""
