"""What a fit whose observations are groups has to say about their rows and effects."""
