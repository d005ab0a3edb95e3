"""Pages that have left the pool: in host memory, and then in a folder."""
