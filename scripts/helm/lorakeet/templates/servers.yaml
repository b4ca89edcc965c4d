{{- if eq (int .Values.server.executorPods) 1 }}
# Each pod is a whole server.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- include "lorakeet.labels" (list . "server") | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.server.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.server.startSeconds 600 }}
  strategy:
    # A cluster may have no spare GPU for a new pod until an old one has gone.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "lorakeet.labels" (list . "server") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "lorakeet.labels" (list . "server") | nindent 8 }}
      annotations: {{- include "lorakeet.scraped" . | nindent 8 }}
    spec:
      {{- include "lorakeet.modelPod" . | nindent 6 }}
      containers:
        - name: server
          args:
            - serve
            - --device={{ if .Values.server.gpus }}cuda{{ else }}cpu{{ end }}
            {{- include "lorakeet.schedulerFlags" . | nindent 12 }}
          {{- include "lorakeet.schedulerContainer" . | nindent 10 }}
          {{- include "lorakeet.executorResources" . | nindent 10 }}
{{- end }}
