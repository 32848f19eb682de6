"""The one way in which a committed run is sent, by a node, a worker or a test's timeline: pack, publish, record."""
