"""A prefill node whose engine is a stock vLLM, which runs as its child."""
