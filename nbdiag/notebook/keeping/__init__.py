"""Keep what a kernel holds: follow its training, save it, restart the process, and load it again."""
