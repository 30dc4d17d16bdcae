"""Formulas, such as `np.log(price) ~ np.log(carat) * cut + bs(depth, df=5)`."""
