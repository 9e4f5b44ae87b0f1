"""Turns text files into the rows of an exported language model."""
