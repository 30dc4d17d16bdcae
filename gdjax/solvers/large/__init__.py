"""Fits with too many terms to whiten: many levels, sparse columns, or more terms than rows."""
