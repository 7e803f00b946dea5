"""What runs in the server, which imports the libraries once, forks each replay, and judges the results."""
