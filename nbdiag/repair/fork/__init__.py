"""What runs in a fork: one replay, with the value of each expression, and what training is fed and makes."""
