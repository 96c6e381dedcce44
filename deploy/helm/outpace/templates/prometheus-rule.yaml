{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- merge (include "outpace.metadata" . | fromYaml) (dict "labels" .Values.prometheusRule.labels) | toYaml | nindent 2 }}
spec:
  {{- /* The operator names a job after its Service. */}}
  {{- .Files.Get "alerts.yaml" | replace ".*outpace.*" (include "outpace.name" .) | fromYaml | toYaml | nindent 2 }}
{{- end }}
