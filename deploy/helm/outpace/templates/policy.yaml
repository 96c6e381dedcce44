{{- if regexMatch "(?im)^\\x{FEFF}?server *:" .Values.policy }}
  {{- fail "take `server` out of the policy; its keys go in the value `server`" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "outpace.metadata" . | nindent 2 }}
{{- /* The policy stays text, since Helm would drop its nulls. It comes first, so that its lines keep their numbers. */}}
data:
  {{- dict "outpace.yaml" (printf "%s\n%s\n" .Values.policy (include "outpace.server" .)) | toYaml | nindent 2 }}
