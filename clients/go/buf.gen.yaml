version: v2
inputs:
  - proto_file: ../../protos/inference.proto
plugins:
  - { local: protoc-gen-go, out: ., opt: module=lorakeet }
  - { local: protoc-gen-go-grpc, out: ., opt: module=lorakeet }
