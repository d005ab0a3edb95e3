"""The OpenAI API, as a thin layer over neutral requests and replies."""
