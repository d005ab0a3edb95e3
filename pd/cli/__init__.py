"""The pd command."""
