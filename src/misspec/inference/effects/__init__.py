"""What a fit expects of the response, and how that changes with the variables."""
