"""The API, the command line and the pages, with much stored."""
