{{- $components := list "server" }}
{{- if gt (int .Values.server.executorPods) 1 }}{{ $components = append $components "executor" }}{{ end }}
{{- if .Values.gateway.replicas }}{{ $components = append $components "gateway" }}{{ end }}
{{- range $component := $components }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "lorakeet.labels" (list $ $component) | nindent 6 }}
{{- end }}
