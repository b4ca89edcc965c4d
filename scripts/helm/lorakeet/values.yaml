# An image built from scripts/Dockerfile.
image: lorakeet:latest
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# A Hugging Face id, or a path in one of `server.volumes`.
model: ""

# The Secret whose key `keys.toml` is the file of --api-keys. Without one, allowUnauthenticated must be true.
apiKeysSecret: ""
allowUnauthenticated: false

# With these, all servers have the same adapters. The Secret's key `url` is the value of --registry.
registry:
  secret: ""
  adapterStore: ""

# Secrets whose keys become the servers' variables, such as AWS_ACCESS_KEY_ID and HF_TOKEN.
environmentSecrets: []

# With `server.executorPods` above 1: the Secret whose key `secret` is the file of --executor-secret-file.
executorSecret: ""

server:
  replicas: 2
  # For each pod that has executors. With 0 they run on the CPU.
  gpus: 1
  gpuResource: nvidia.com/gpu
  # Above 1, a server's executors run in this many pods, which torchrun joins, and its scheduler has a pod of its own.
  executorPods: 1
  # Any other flags of `lorakeet serve`, such as ["--tensor-parallel", "2"].
  flags: []
  # For open requests to finish. A stream that takes longer goes on at another server.
  drainSeconds: 60
  # For the model to be downloaded and loaded.
  startSeconds: 1800
  resources:
    requests: {cpu: "4", memory: 16Gi}
  # Of a scheduler that has a pod of its own.
  schedulerResources:
    requests: {cpu: "2", memory: 8Gi}
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  serviceAccountName: ""

# It needs an adapter that offers Prometheus' lorakeet_waiting_requests as a custom metric of pods.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  waitingRequests: 8

gateway:
  # 0 leaves it out.
  replicas: 2
  flags: []
  resources:
    requests: {cpu: 500m, memory: 512Mi}
