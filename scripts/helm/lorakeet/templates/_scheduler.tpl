{{/* The flags that `lorakeet serve` and `lorakeet scheduler` share. */}}
{{- define "lorakeet.schedulerFlags" -}}
- {{ printf "--model=%s" (required "model must be set" .Values.model) | quote }}
- --listen=0.0.0.0:50051
- --metrics-listen=0.0.0.0:9400
- --state-dir=/var/cache/lorakeet/state
- --grace-period={{ .Values.server.drainSeconds }}
- --log-format=json
{{- if .Values.apiKeysSecret }}
- --api-keys=/etc/lorakeet/api-keys/keys.toml
{{- else if .Values.allowUnauthenticated }}
- --allow-unauthenticated
{{- else }}
{{- fail "set apiKeysSecret, or accept calls without a key with allowUnauthenticated" }}
{{- end }}
{{- if or .Values.registry.secret .Values.registry.adapterStore }}
{{- $store := required "registry.secret needs registry.adapterStore" .Values.registry.adapterStore }}
- {{ printf "--adapter-store=%s" $store | quote }}
{{- end }}
{{- range .Values.server.flags }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "lorakeet.schedulerContainer" -}}
{{ include "lorakeet.modelContainer" . }}
{{- if .Values.registry.adapterStore }}
env:
  - name: LORAKEET_REGISTRY
    valueFrom:
      secretKeyRef:
        name: {{ required "registry.adapterStore needs registry.secret" .Values.registry.secret | quote }}
        key: url
{{- end }}
ports:
  - {name: grpc, containerPort: 50051}
  - {name: metrics, containerPort: 9400}
startupProbe:
  grpc: {port: 50051}
  periodSeconds: 5
  failureThreshold: {{ div .Values.server.startSeconds 5 }}
readinessProbe:
  grpc: {port: 50051}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 2
# Health also fails while an executor restarts, which needs no new pod. The metrics fail only if the scheduler hangs.
livenessProbe:
  httpGet: {path: /metrics, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 15
{{- end }}

{{- define "lorakeet.scraped" -}}
prometheus.io/scrape: "true"
prometheus.io/port: "9400"
{{- end }}
