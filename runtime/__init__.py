"""The host side: text, scheduling and the command line."""
