"""From a rejected model to a better one: changes are screened by their scores, refitted, and ranked."""
