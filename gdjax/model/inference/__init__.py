"""Standard errors: the sampling covariance of θ, and how it is estimated."""
