"""Each use of a library's private parts, and what differs between the libraries' versions."""
