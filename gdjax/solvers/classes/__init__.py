"""The multinomial loss, whose predictions for the classes are coupled by one Hessian."""
