"""Models, data sets, the trainer and the network emulator behind the commands."""
