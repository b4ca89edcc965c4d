{{- if .Values.gateway.replicas }}
{{- $drainSeconds := 30 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- include "lorakeet.labels" (list . "gateway") | nindent 4 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  progressDeadlineSeconds: {{ add .Values.server.startSeconds 600 }}
  selector:
    matchLabels: {{- include "lorakeet.labels" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "lorakeet.labels" (list . "gateway") | nindent 8 }}
    spec:
      {{- include "lorakeet.pod" (list . $drainSeconds) | nindent 6 }}
      containers:
        - name: gateway
          args:
            - gateway
            - --server={{ .Release.Name }}-server:50051
            - --listen=0.0.0.0:8000
            - --log-format=json
            {{- if not .Values.apiKeysSecret }}
            - --allow-unauthenticated
            {{- end }}
            {{- range .Values.gateway.flags }}
            - {{ quote . }}
            {{- end }}
          {{- include "lorakeet.container" . | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 6
            failureThreshold: {{ div .Values.server.startSeconds 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 6
          livenessProbe:
            tcpSocket: {port: http}
          resources: {{ toJson .Values.gateway.resources }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-gateway
  labels: {{- include "lorakeet.labels" (list . "gateway") | nindent 4 }}
spec:
  selector: {{- include "lorakeet.labels" (list . "gateway") | nindent 4 }}
  ports:
    - {name: http, port: 8000}
{{- end }}
