"""Argument parsing, terminal output and error handling shared by the commands."""
