"""An operand on the wrong device, or of the wrong dtype."""
