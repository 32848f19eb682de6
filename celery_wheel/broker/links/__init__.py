"""Connections that publish, one for each kind of broker."""
