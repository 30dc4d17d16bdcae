"""Frames and files as sources of rows."""
