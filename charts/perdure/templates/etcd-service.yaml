{{- if not .Values.etcd.external.endpoints -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "perdure.metadata" (list $ "etcd") | nindent 2 }}
spec:
  clusterIP: None
  # Members need each other's names to become ready. A member also admits a peer only if a name in
  # its certificate resolves to the address it calls from, and this Service's name is that one.
  publishNotReadyAddresses: true
  selector:
    {{- include "perdure.selectorLabels" "etcd" | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
{{- end }}
