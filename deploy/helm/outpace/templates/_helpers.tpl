{{/* It always contains "outpace", which the alerts look for in a job's name. */}}
{{- define "outpace.name" -}}
{{- contains "outpace" .Release.Name | ternary .Release.Name (printf "%s-outpace" .Release.Name) -}}
{{- end -}}

{{- define "outpace.selector" -}}
app.kubernetes.io/name: outpace
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "outpace.metadata" -}}
name: {{ include "outpace.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "outpace.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* The policy's `server`: the user's keys and the chart's. */}}
{{- define "outpace.server" -}}
{{- $own := dict
  "listen" "0.0.0.0:8080"
  "admin" "0.0.0.0:8081"
  "admin_token" "${file:/run/secrets/outpace/admin-token}"
  "admin_read_token" "${file:/run/secrets/outpace/read-token}"
  "secret" "${file:/run/secrets/outpace/secret}"
  "state_dir" "/var/lib/outpace"
  "drain" (printf "%ds" (int .Values.drainSeconds))
-}}
{{- range concat (keys $own) (list "ca" "tls") -}}
  {{- if hasKey $.Values.server . -}}
    {{- fail (printf "the chart sets server.%s itself; see the values secret, caSecret, tlsSecret and drainSeconds" .) -}}
  {{- end -}}
{{- end -}}
{{- if .Values.caSecret -}}
  {{- $_ := set $own "ca" (dict "cert" "/run/secrets/outpace-ca/tls.crt" "key" "/run/secrets/outpace-ca/tls.key") -}}
{{- end -}}
{{- if .Values.tlsSecret -}}
  {{- $_ := set $own "tls" (dict "cert" "/run/secrets/outpace-tls/tls.crt" "key" "/run/secrets/outpace-tls/tls.key") -}}
{{- end -}}
{{- $host := printf "%s.%s" (include "outpace.name" .) .Release.Namespace -}}
{{- $names := list $host (printf "%s.svc" $host) (printf "%s.svc.cluster.local" $host) -}}
{{- $_ := set $own "names" (concat $names (.Values.server.names | default list | toStrings)) -}}
{{- dict "server" (merge $own .Values.server) | toYaml -}}
{{- end -}}
