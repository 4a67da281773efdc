"""What single units do to the estimates."""
