{{- if not .Values.server.store }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "outpace.metadata" . | nindent 2 }}
  annotations:
    # It holds what was spent, and the CA that callers trust.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ .Values.volume.size | quote }} }
{{- end }}
