"""What runs in vLLM's own processes and environment. It needs nothing that vLLM lacks, but xxhash."""
