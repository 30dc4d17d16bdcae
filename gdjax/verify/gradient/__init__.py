"""`check_gradient`: a gradient against finite differences."""
