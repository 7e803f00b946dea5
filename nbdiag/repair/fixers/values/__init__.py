"""Values that are no probabilities, or are not finite."""
