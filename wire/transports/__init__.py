"""Ways to move bytes from one node's pool into another's."""
