"""Firing, in the order of the work: commit, build, timing wheel, dispatch, record."""
