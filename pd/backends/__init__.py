"""One set of operations, implemented once for each kind of device."""
