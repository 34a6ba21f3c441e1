{{- with (.Values.monitoring).grafana }}
{{- if .dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tuneguard.name" $ }}-dashboards
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{- include "tuneguard.labelsWith" (list $ .dashboards.labels) | nindent 4 }}
  annotations: {{ .dashboards.annotations | default dict | toJson }}
data:
  {{- range $path, $_ := $.Files.Glob "files/dashboards/*.json" }}
  {{ base $path }}: {{ include "tuneguard.monitoringFile" (list $ $path) | fromJson | toJson | quote }}
  {{- end }}
{{- end }}
{{- if .alerts.enabled }}
{{- $group := include "tuneguard.alertGroup" (list $ "grafana") | fromJson }}
{{- $_ := set $group "folder" (replace "$" "$$" .alerts.folder) }}
{{- $_ := set $group "orgId" .alerts.orgId }}
{{- /* Grafana keeps a rule that has left the file, until it is told to delete it. */}}
{{- $deleted := list }}
{{- range $.Values.monitoring.alerts.disabled }}
{{- $deleted = append $deleted (dict "orgId" $group.orgId "uid" (lower .)) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tuneguard.name" $ }}-alerts
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{- include "tuneguard.labelsWith" (list $ .alerts.labels) | nindent 4 }}
data:
  tuneguard-alerts.yaml: |
    {{- dict "apiVersion" 1 "groups" (list $group) "deleteRules" $deleted | toYaml | nindent 4 }}
{{- end }}
{{- end }}
