"""Each trick for speed, against the plain way."""
