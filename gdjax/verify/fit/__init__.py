"""`Fit.verify`: a fit against an oracle that shares no code with the solvers."""
