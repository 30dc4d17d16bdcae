"""Extended precision, and factors of small matrices."""
