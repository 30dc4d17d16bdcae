"""`fit`, `solve` and their results."""
