{{- /* Kubernetes adds these to its own view, edit and admin roles. Nobody but the controller writes a status. */ -}}
{{- if .Values.userRoles }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "tuneguard.name" . }}-view
  labels:
    {{- include "tuneguard.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [tuneguard.dev], resources: [finetunejobs, finetunejobs/status], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "tuneguard.name" . }}-edit
  labels:
    {{- include "tuneguard.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [tuneguard.dev]
    resources: [finetunejobs]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
