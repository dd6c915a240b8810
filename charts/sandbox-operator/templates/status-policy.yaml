{{- /*
A SandboxSession's status is not a subresource, so RBAC cannot tell a patch of it from a stop request. This policy
requires the update verb for it, which the operator has and no user role does. A create is not checked, so restores work.

The policy is cluster-wide. It is installed with the CRDs or with the user roles, which are cluster-wide too.
*/ -}}
{{- if or .Values.crds.install (and .Values.rbac.aggregate (not .Values.watchNamespaces)) -}}
{{- $name := print (include "sandbox-operator.name" .) "-session-status" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "sandbox-operator.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [sandbox-operator.dev]
        apiVersions: ["*"]
        resources: [sandboxsessions]
        operations: [UPDATE]
  matchConditions:
    - name: not-the-operator
      expression: request.userInfo.username != "system:serviceaccount:{{ .Release.Namespace }}:{{ include "sandbox-operator.name" . }}"
  validations:
    - expression: >-
        (has(object.status) ? has(oldObject.status) && object.status == oldObject.status : !has(oldObject.status))
        || authorizer.requestResource.check("update").allowed()
      reason: Forbidden
      message: only the operator writes a SandboxSession's status; to end a run, use `kubectl sandbox stop`
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "sandbox-operator.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
