"""The router: the OpenAI API in front, leases and attempts behind."""
