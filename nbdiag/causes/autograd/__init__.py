"""Errors that `backward()` reports, and that another line causes."""
