{{/* The seconds for which a stopping pod still takes calls, while it is dropped from Services. */}}
{{- define "lorakeet.lingerSeconds" }}5{{ end }}

{{/* Takes the root and a component's name. */}}
{{- define "lorakeet.labels" -}}
app.kubernetes.io/name: lorakeet
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* What every pod has. Takes the root and the seconds of its drain. */}}
{{- define "lorakeet.pod" -}}
{{- $values := (first .).Values -}}
terminationGracePeriodSeconds: {{ add (include "lorakeet.lingerSeconds" .) (last .) 15 }}
automountServiceAccountToken: false
# A Service's variables could be taken for LORAKEET_ settings.
enableServiceLinks: false
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What every container has. */}}
{{- define "lorakeet.container" -}}
image: {{ .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
lifecycle:
  preStop:
    exec: {command: [sleep, "{{ include "lorakeet.lingerSeconds" . }}"]}
{{- end }}

{{/* What a pod has that opens the model. */}}
{{- define "lorakeet.modelPod" -}}
{{ include "lorakeet.pod" (list . .Values.server.drainSeconds) }}
serviceAccountName: {{ .Values.server.serviceAccountName | quote }}
nodeSelector: {{ toJson .Values.server.nodeSelector }}
tolerations: {{ toJson .Values.server.tolerations }}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: home, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory}}
  {{- with .Values.apiKeysSecret }}
  - {name: api-keys, secret: {secretName: {{ quote . }}, defaultMode: 288}}
  {{- end }}
  {{- with .Values.executorSecret }}
  - {name: executor-secret, secret: {secretName: {{ quote . }}, defaultMode: 288}}
  {{- end }}
  {{- range .Values.server.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "lorakeet.modelContainer" -}}
{{ include "lorakeet.container" . }}
envFrom:
  {{- range .Values.environmentSecrets }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: home, mountPath: /var/cache/lorakeet}
  - {name: shm, mountPath: /dev/shm}
  {{- if .Values.apiKeysSecret }}
  - {name: api-keys, mountPath: /etc/lorakeet/api-keys, readOnly: true}
  {{- end }}
  {{- if .Values.executorSecret }}
  - {name: executor-secret, mountPath: /etc/lorakeet/executor, readOnly: true}
  {{- end }}
  {{- range .Values.server.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Of a container that runs executors. */}}
{{- define "lorakeet.executorResources" -}}
{{- $resources := deepCopy .Values.server.resources }}
{{- if .Values.server.gpus }}
{{- $resources = merge $resources (dict "limits" (dict .Values.server.gpuResource .Values.server.gpus)) }}
{{- end -}}
resources: {{ toJson $resources }}
{{- end }}
