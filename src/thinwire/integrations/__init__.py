"""Thin layers that fit thinwire into other training frameworks."""
