"""Generated gRPC stubs. `inference_pb2` and `inference_pb2_grpc` are public; `executor_*` is internal."""
