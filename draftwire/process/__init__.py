"""Being a program: flags, signals, logs, progress and metrics."""
