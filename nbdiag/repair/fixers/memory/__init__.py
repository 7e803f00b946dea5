"""Work that does not fit the GPU."""
