"""Readers of file formats. Each turns the bytes of one file into a `Table`."""
