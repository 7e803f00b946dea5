"""A label or an id out of range: it is numbered otherwise, the size is wrong, or it means nothing."""
