"""The part of a worker that keeps `wheel_limits`."""
