version: v2
modules:
  - path: protos
lint:
  use: [STANDARD]
  except: [PACKAGE_DIRECTORY_MATCH, DIRECTORY_SAME_PACKAGE]
  ignore: [protos/executor.proto]
breaking:
  use: [FILE]
  ignore: [protos/executor.proto]
