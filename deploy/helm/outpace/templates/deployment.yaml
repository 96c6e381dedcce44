{{- $shared := .Values.server.store }}
{{- if and (gt (int .Values.replicas) 1) (not $shared) }}
  {{- fail "several replicas need server.store, or each would spend the whole of every limit" }}
{{- end }}
{{- if and $shared (not .Values.caSecret) }}
  {{- fail "nodes with a store make no CA: make one with `outpace ca`, and name its Secret in caSecret" }}
{{- end }}
{{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository }}
{{- $scheme := .Values.tlsSecret | empty | ternary "HTTP" "HTTPS" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "outpace.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  strategy:
    {{- if $shared }}
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
    {{- else }}
    # Only one process can hold the state.
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- include "outpace.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "outpace.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/server" (include "outpace.server" . | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.stopDelaySeconds .Values.drainSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Or each mount would open the state's private files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: outpace
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env: {{ toJson .Values.env }}
          ports:
            - { name: proxy, containerPort: 8080 }
            - { name: admin, containerPort: 8081 }
          startupProbe:
            httpGet: { path: /healthz, port: admin, scheme: {{ $scheme }} }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /healthz, port: admin, scheme: {{ $scheme }} }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: admin, scheme: {{ $scheme }} }
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # SIGTERM closes the port at once, before every node has heard that the pod is leaving.
            preStop:
              exec: { command: [sleep, "{{ int .Values.stopDelaySeconds }}"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources: {{ toJson .Values.resources }}
          # No subPath: a file mounted that way is never updated.
          volumeMounts:
            - { name: policy, mountPath: /etc/outpace, readOnly: true }
            - { name: secrets, mountPath: /run/secrets/outpace, readOnly: true }
            {{- if .Values.caSecret }}
            - { name: ca, mountPath: /run/secrets/outpace-ca, readOnly: true }
            {{- end }}
            {{- if .Values.tlsSecret }}
            - { name: tls, mountPath: /run/secrets/outpace-tls, readOnly: true }
            {{- end }}
            {{- if not $shared }}
            - { name: state, mountPath: /var/lib/outpace }
            {{- end }}
      volumes:
        - name: policy
          configMap: { name: {{ include "outpace.name" . }} }
        - name: secrets
          secret: { secretName: {{ .Values.secret | quote }}, defaultMode: 0440 }
        {{- if .Values.caSecret }}
        - name: ca
          secret: { secretName: {{ .Values.caSecret | quote }}, defaultMode: 0440 }
        {{- end }}
        {{- if .Values.tlsSecret }}
        - name: tls
          secret: { secretName: {{ .Values.tlsSecret | quote }}, defaultMode: 0440 }
        {{- end }}
        {{- if not $shared }}
        - name: state
          persistentVolumeClaim: { claimName: {{ include "outpace.name" . }} }
        {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "outpace.selector" . | nindent 14 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
