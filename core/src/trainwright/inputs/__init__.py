"""Reads the files that people write, and explains what is wrong with them."""
