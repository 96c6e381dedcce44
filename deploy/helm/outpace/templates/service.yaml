apiVersion: v1
kind: Service
metadata:
  {{- include "outpace.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "outpace.selector" . | nindent 4 }}
  ports:
    # A service mesh must not read CONNECT as HTTP of its own.
    - { name: proxy, port: 8080, targetPort: proxy, appProtocol: tcp }
    - { name: admin, port: 8081, targetPort: admin, appProtocol: http }
