{{- if .Values.autoscaling.enabled }}
{{- if gt (int .Values.server.executorPods) 1 }}
{{- fail "autoscaling adds one pod at a time, so it cannot go with server.executorPods above 1" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ .Release.Name }}-server
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .Release.Name }}-server}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: lorakeet_waiting_requests}
        target: {type: AverageValue, averageValue: "{{ .Values.autoscaling.waitingRequests }}"}
  behavior:
    # An empty queue does not show how much room is spare, and a new server takes minutes to start.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
