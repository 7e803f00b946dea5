"""From a failure to tried fixes: watch a replay, propose edits, try each, and measure what it changes.

`kernel` runs in the user's kernel, `server` in the process that it starts, and `fork` and `fixers` in that one's forks.
"""
