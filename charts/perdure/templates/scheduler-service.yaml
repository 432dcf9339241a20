apiVersion: v1
kind: Service
metadata:
  {{- include "perdure.metadata" (list $ "scheduler") | nindent 2 }}
spec:
  clusterIP: None
  # Sidecars judge each replica for themselves, and a name that vanished would be cached as missing.
  publishNotReadyAddresses: true
  selector:
    {{- include "perdure.selectorLabels" "scheduler" | nindent 4 }}
  ports:
    - {name: grpc, port: 50006}
