"""The plane classifier: its manifest and its networks."""
