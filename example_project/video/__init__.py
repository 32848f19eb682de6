"""The operations of a video site."""
