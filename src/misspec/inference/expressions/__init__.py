"""Functions of named parameters, read from text such as "a = b = 0, exp(g[T.b]) = 2"."""
