"""The centre: models, their terms, the sampling of the rows, and the reducer that sums over them."""
