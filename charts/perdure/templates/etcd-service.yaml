{{- if not .Values.etcd.external.endpoints -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "perdure.metadata" (list $ "etcd") | nindent 2 }}
spec:
  clusterIP: None
  # Members need each other's names to become ready.
  publishNotReadyAddresses: true
  selector:
    {{- include "perdure.selectorLabels" "etcd" | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
{{- end }}
