"""Bytes between nodes: rendezvous, the transport, routing, liveness and link probes."""
