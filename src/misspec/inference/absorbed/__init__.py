"""What procedures need besides, where fixed effects are absorbed."""
