# Enforces a platform team's rules in each namespace that has the label example.com/agents: "true".
# An environment can override the chart's environmentDefaults, but not these rules. Most rules match Pods and PVCs,
# where the defaults, the environment and its profile have all been applied. The operator creates both in a dry run,
# so an environment that violates a rule is not Ready, shows the rule's message and claims no work.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sandbox-rules
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, persistentvolumeclaims]}
      - apiGroups: [sandbox-operator.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [selfhostedenvironments, selfhostedenvironments/scale]
  matchConditions:
    - name: environments-and-managed-objects
      expression: >-
        request.resource.group == 'sandbox-operator.dev'
        || object.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'sandbox-operator'
  variables:
    - {name: kind, expression: request.kind.kind}
  validations:
    - expression: variables.kind != 'Pod' || object.spec.?runtimeClassName.orValue('') == 'gvisor'
      message: sandboxes must run under gVisor; set podTemplate.runtimeClassName to gvisor
    - expression: variables.kind != 'Pod' || object.metadata.labels[?'cost-centre'].orValue('') != ''
      message: sandboxes are charged back; set the label cost-centre in podTemplate.labels
    - expression: >-
        variables.kind != 'PersistentVolumeClaim'
        || !quantity(object.spec.resources.requests.storage).isGreaterThan(quantity('50Gi'))
      message: workspace.size may be at most 50Gi
    - expression: variables.kind != 'SelfHostedEnvironment' || object.spec.network.enforcement == 'Required'
      message: network.enforcement must be Required
    - expression: >-
        (variables.kind != 'SelfHostedEnvironment' || object.spec.maxSessions <= 100)
        && (variables.kind != 'Scale' || object.spec.?replicas.orValue(0) <= 100)
      message: maxSessions may be at most 100
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sandbox-rules
spec:
  policyName: sandbox-rules
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels:
        example.com/agents: "true"
