"""Conversions between protobuf messages and the dataclasses used inside the programs: a module for each proto file."""
