# Chart values for OpenShift. See docs/platforms.md.
environmentDefaults:
  podTemplate:
    # restricted-v2 assigns the user and fsGroup from the namespace's range, and refuses any other.
    runAsPlatformUser: true
    annotations:
      # An administrator's helper Pod for `kubectl sandbox cp` or `doctor` must get the same user as a session's Pod.
      openshift.io/required-scc: restricted-v2
