"""What is particular to a platform, and the choice between the platforms."""
