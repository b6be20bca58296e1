"""Supervised training and source-free adaptation, on one resumable trainer."""
