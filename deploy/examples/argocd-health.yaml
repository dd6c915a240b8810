# An Argo CD health check for SelfHostedEnvironment. Merge it into Argo CD's ConfigMap:
#   kubectl --namespace argocd patch configmap argocd-cm --patch-file deploy/examples/argocd-health.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.sandbox-operator.dev_SelfHostedEnvironment: |
    local status = obj.status or {}
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local ready = conditions.Ready
    if ready == nil or status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "waiting for the operator"}
    elseif conditions.Stalled ~= nil then
      return {status = "Degraded", message = ready.message}
    elseif ready.status ~= "True" then
      return {status = "Progressing", message = ready.message}
    elseif obj.spec.suspend then
      return {status = "Suspended", message = ready.message}
    end
    return {status = "Healthy", message = ready.message}
