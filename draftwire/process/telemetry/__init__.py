"""What a program tells its operator of each request: metrics, spans and ids."""
