"""`tensorweld.compile` and the functions around it."""
