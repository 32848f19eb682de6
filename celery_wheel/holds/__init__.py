"""Holds, which stop the sending of some work for a while and drop none of it."""
