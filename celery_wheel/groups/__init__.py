"""Groups, by which the schedules, workflows and runs of one tenant are counted and erased together."""
