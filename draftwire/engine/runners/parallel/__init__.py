"""Tensor parallelism: one model over several processes. It has run on gloo, and never on NCCL or on two hosts."""
