apiVersion: v1
kind: Service
metadata:
  {{- include "perdure.metadata" (list $ "operator") | nindent 2 }}
spec:
  selector:
    {{- include "perdure.selectorLabels" "operator" | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: delivery, port: 6500, targetPort: delivery}
