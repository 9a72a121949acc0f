"""The write-once cache, and the states that hold it."""
