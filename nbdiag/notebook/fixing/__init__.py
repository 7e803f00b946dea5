"""From a fix to training again: make its edits, run what depends on them, and have the notebook's text follow."""
