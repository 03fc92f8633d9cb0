"""Algorithm 1: what to send. Rules, the dense passes and the wire format, with no I/O."""
