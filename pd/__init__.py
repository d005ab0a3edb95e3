"""The engine, and what the services share."""
