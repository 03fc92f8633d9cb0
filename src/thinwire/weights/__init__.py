"""The replica: the shared weights, the residual and the lead behind a model's tensors."""
