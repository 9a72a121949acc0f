"""Runs any number of requests in a few compiled programs."""
