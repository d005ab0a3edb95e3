"""A node of several processes. Rank 0 decides everything, and the others compute and copy as it orders."""
