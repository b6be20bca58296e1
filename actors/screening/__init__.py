"""The reader, detector and fusion actors of one site."""
