"""`pd bench`: measures any OpenAI-compatible server."""
