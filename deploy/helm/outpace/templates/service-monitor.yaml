{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- merge (include "outpace.metadata" . | fromYaml) (dict "labels" .Values.serviceMonitor.labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "outpace.selector" . | nindent 6 }}
  endpoints:
    - port: admin
      interval: 15s
      {{- if .Values.tlsSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "outpace.name" . }}.{{ .Release.Namespace }}.svc
        ca:
          secret: { name: {{ .Values.tlsSecret | quote }}, key: ca.crt }
      {{- end }}
      authorization:
        credentials: { name: {{ .Values.secret | quote }}, key: read-token }
{{- end }}
