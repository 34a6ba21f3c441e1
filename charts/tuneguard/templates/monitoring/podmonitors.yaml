{{- /* After `helm upgrade --reuse-values` from a release that had no such values, there are none. */ -}}
{{- with .Values.monitoring }}
{{- if include "tuneguard.wanted" (list $ .podMonitors.enabled "PodMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "tuneguard.name" $ }}-guards
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "tuneguard.labelsWith" (list $ .labels) | nindent 4 }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: tuneguard}
    matchExpressions:
      - {key: tuneguard.dev/job, operator: Exists}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .podMonitors.interval }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "tuneguard.name" $ }}-controller
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "tuneguard.labelsWith" (list $ .labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tuneguard.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .podMonitors.interval }}
      # A job's series carry the job's namespace, which Prometheus renames in favour of the controller's. Unlike
      # honorLabels, this also works under overrideHonorLabels.
      metricRelabelings:
        - {action: replace, sourceLabels: [exported_namespace], regex: (.+), targetLabel: namespace}
        - {action: labeldrop, regex: exported_namespace}
{{- end }}
{{- end }}
