apiVersion: v1
kind: Service
metadata:
  {{- include "sandbox-operator.metadata" . | nindent 2 }}
spec:
  # No Pod serves until a replica has answered on the control port, and a replica that is not ready can answer too.
  publishNotReadyAddresses: true
  selector:
    {{- include "sandbox-operator.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: 8080
      targetPort: http
    # `doctor` and the Pods of version 0.1.0 probe this port through the Service.
    - name: canary
      port: 8081
      targetPort: canary
    - name: canary-control
      port: 8083
      targetPort: canary-control
