"""A decode node: the engine behind tenancies."""
