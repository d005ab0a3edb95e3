"""What prefill and decode nodes share: sizing, start-up, and the ties to routers."""
