"""Plane protocols, quality assessment, and the flow that screens a batch of files."""
