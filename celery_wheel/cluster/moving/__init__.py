"""Moving a namespace to another list of databases."""
