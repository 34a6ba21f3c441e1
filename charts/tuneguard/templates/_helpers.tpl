{{- define "tuneguard.name" -}}
{{ (contains "tuneguard" .Release.Name | ternary .Release.Name (printf "%s-tuneguard" .Release.Name)) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "tuneguard.selector" -}}
app.kubernetes.io/name: tuneguard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tuneguard.labels" -}}
{{ include "tuneguard.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the chart's context and "operator" or "trainer". */}}
{{- define "tuneguard.image" -}}
{{- $root := first . -}}
{{ $root.Values.image.registry }}/tuneguard-{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}

{{/* tuneguard.controller.config.Config */}}
{{- define "tuneguard.config" -}}
trainerImage: {{ .Values.trainer.image | default (include "tuneguard.image" (list . "trainer")) | quote }}
guardImage: {{ include "tuneguard.image" (list . "operator") | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
trainerEnv: {{ toJson .Values.trainer.env }}
podSecurityContext: {{ toJson (.Values.trainer.podSecurityContext | default dict) }}
guardResources: {{ toJson (.Values.guard.resources | default dict) }}
namespaces: {{ toJson (.Values.namespaces | default list) }}
{{- if (.Values.networkPolicy).enabled }}
guardReaders:
  - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}}
    podSelector: {matchLabels: {{ include "tuneguard.selector" . | fromYaml | toJson }}}
  {{- range .Values.networkPolicy.prometheus }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
