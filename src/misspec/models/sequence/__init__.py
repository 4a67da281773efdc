"""Golden's (1995) digraph model of categorical sequences."""
