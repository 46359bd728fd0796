"""Measuring a server from the client's side."""
