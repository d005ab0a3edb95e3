"""Tree speculation: tokens are guessed ahead, and one pass verifies them all."""
