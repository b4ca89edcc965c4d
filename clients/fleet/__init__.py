"""Makes several servers look like one gRPC channel, on which no server's death ends a stream."""
