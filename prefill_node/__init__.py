"""A prefill node: the engine behind a sender."""
