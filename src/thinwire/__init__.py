"""Train one PyTorch model on many devices over slow links."""
