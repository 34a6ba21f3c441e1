{{- with .Values.monitoring }}
{{- if include "tuneguard.wanted" (list $ .prometheusRule.enabled "PrometheusRule") }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "tuneguard.name" $ }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "tuneguard.labelsWith" (list $ .labels) | nindent 4 }}
spec:
  groups: {{- include "tuneguard.alertGroup" (list $ "prometheus") | fromJson | list | toYaml | nindent 4 }}
{{- end }}
{{- end }}
