"""Model families, written against the back ends' operations."""
