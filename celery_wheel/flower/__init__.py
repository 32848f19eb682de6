"""Pages, REST and metrics inside Flower."""
