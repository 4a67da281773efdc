"""Users' functions, traced, differentiated and compiled by JAX."""
