"""Deciders of the ratio, the order and the routes. They read no clock and do no I/O."""
