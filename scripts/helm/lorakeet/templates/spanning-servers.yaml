{{- if gt (int .Values.server.executorPods) 1 }}
{{- $_ := required "server.executorPods above 1 needs executorSecret" .Values.executorSecret }}
{{- range $index := until (int .Values.server.replicas) }}
{{- $scheduler := printf "%s-scheduler-%d" $.Release.Name $index }}
{{- $executors := printf "%s-executors-%d" $.Release.Name $index }}
---
# A server whose executors span pods: its scheduler, its executors, and a name for each.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $scheduler }}
  labels: {{- include "lorakeet.labels" (list $ "server") | nindent 4 }}
spec:
  replicas: 1
  progressDeadlineSeconds: {{ add $.Values.server.startSeconds 600 }}
  strategy:
    type: Recreate  # The executors stay with the old scheduler for as long as it runs.
  selector:
    matchLabels:
      lorakeet/part: {{ $scheduler }}
  template:
    metadata:
      labels:
        lorakeet/part: {{ $scheduler }}
        {{- include "lorakeet.labels" (list $ "server") | nindent 8 }}
      annotations: {{- include "lorakeet.scraped" $ | nindent 8 }}
    spec:
      {{- include "lorakeet.modelPod" $ | nindent 6 }}
      containers:
        - name: scheduler
          args:
            - scheduler
            - --executor-listen=0.0.0.0:50052
            - --executor-secret-file=/etc/lorakeet/executor/secret
            {{- include "lorakeet.schedulerFlags" $ | nindent 12 }}
          {{- include "lorakeet.schedulerContainer" $ | nindent 10 }}
          resources: {{ toJson $.Values.server.schedulerResources }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $executors }}
  labels: {{- include "lorakeet.labels" (list $ "executor") | nindent 4 }}
spec:
  serviceName: {{ $executors }}
  replicas: {{ $.Values.server.executorPods }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      lorakeet/part: {{ $executors }}
  template:
    metadata:
      labels:
        lorakeet/part: {{ $executors }}
        {{- include "lorakeet.labels" (list $ "executor") | nindent 8 }}
    spec:
      {{- include "lorakeet.modelPod" $ | nindent 6 }}
      containers:
        - name: executors
          command: [torchrun]
          env:
            # With a shared store, a pod that rejoins waits for ever for what the others sent in the first round.
            - {name: TORCH_DISABLE_SHARE_RDZV_TCP_STORE, value: "1"}
          args:
            - --nnodes={{ $.Values.server.executorPods }}
            - --nproc-per-node={{ max 1 $.Values.server.gpus }}
            - --rdzv-backend=c10d
            - --rdzv-endpoint={{ $executors }}-0.{{ $executors }}:29500
            - --rdzv-id={{ $executors }}
            - --max-restarts=1000000
            - --module
            - lorakeet
            - executor
            - --scheduler={{ $scheduler }}:50052
            - --executor-secret-file=/etc/lorakeet/executor/secret
            - --device={{ if $.Values.server.gpus }}cuda{{ else }}cpu{{ end }}
            - --grace-period={{ $.Values.server.drainSeconds }}
            - --log-format=json
          {{- include "lorakeet.modelContainer" $ | nindent 10 }}
          {{- include "lorakeet.executorResources" $ | nindent 10 }}
{{- range $name := list $scheduler $executors }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # None of them is ready until they have met.
  selector:
    lorakeet/part: {{ $name }}
{{- end }}
{{- end }}
{{- end }}
