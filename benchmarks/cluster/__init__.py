"""How nodes share work, and what faults and long runs do to them."""
