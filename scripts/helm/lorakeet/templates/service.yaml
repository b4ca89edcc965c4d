# Its name has an address for each ready server, among which Lorakeet's own clients choose.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-server
  labels: {{- include "lorakeet.labels" (list . "server") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "lorakeet.labels" (list . "server") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
    - {name: metrics, port: 9400}
