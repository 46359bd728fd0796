"""Many streams in one gRPC call, so that a pass costs one message. batch.proto is the contract."""
