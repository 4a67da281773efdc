"""From the text of a formula to the values of its factors."""
