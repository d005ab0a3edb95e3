"""What crosses a process boundary: messages, cache layouts, the handoff and its transports."""
