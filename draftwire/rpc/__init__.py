"""Talking over gRPC: addresses, channels, TLS and keys, health, and serving a stream."""
