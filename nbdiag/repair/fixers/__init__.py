"""The fixers. Each proposes edits for one reading of a mistake. Trials and their measurements decide among them."""
