"""A model's terms, their scaling, and the way back to the user's units."""
