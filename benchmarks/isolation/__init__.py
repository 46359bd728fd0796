"""What one hostile client or bad model costs a stream that is running beside it."""
