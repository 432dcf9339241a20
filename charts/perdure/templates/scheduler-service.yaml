apiVersion: v1
kind: Service
metadata:
  {{- include "perdure.metadata" (list $ "scheduler") | nindent 2 }}
spec:
  clusterIP: None
  # Sidecars check each replica's health themselves, and DNS would cache a removed name as missing.
  publishNotReadyAddresses: true
  selector:
    {{- include "perdure.selectorLabels" "scheduler" | nindent 4 }}
  ports:
    - {name: grpc, port: 50006}
