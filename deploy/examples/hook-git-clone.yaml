# Clones the Git repository that a session names into /workspace/repo, with a token that the agent never sees.
#
#   kubectl -n agents create secret generic git-token --from-file=token
#
# Create sessions with the metadata {"repository": "owner/name"}, and optionally "branch", which may be a tag.
# Whoever creates sessions can read every repository that the token can.
apiVersion: sandbox-operator.dev/v1alpha1
kind: SelfHostedEnvironment
metadata:
  name: with-repository
  namespace: agents
spec:
  environmentId: env_0123
  environmentKeySecretRef: {name: coding}
  hooks:
    env:
      # The metadata selects only a path, so it cannot send the token to another host.
      - {name: GIT_SERVER, value: "https://github.com"}
      - {name: GIT_USER, value: x-access-token}
      - name: GIT_TOKEN
        valueFrom:
          secretKeyRef: {name: git-token, key: token}
    setup:
      timeout: 5m
      command:
        - bash
        - -euc
        - |
          session=$(cat)
          repository=$(jq -r '.metadata.repository // ""' <<<"$session")
          branch=$(jq -r '.metadata.branch // ""' <<<"$session")
          [[ $repository ]] || exit 0
          if [[ ! $repository =~ ^[A-Za-z0-9_][A-Za-z0-9_.-]*(/[A-Za-z0-9_.-]+)*$ || $repository == *..* ]]; then
            echo "the session's metadata.repository must look like owner/name" >&2
            exit 1
          fi
          # The agent may have created an existing path, and Git would run the programs named in its configuration.
          [[ ! -e /workspace/repo && ! -L /workspace/repo ]] || exit 0

          # Clone into a temporary directory, and rename it when the clone is complete.
          clone=$(mktemp -d /workspace/.clone.XXXXXX)
          trap 'rm -rf "$clone"' EXIT
          # Settings that come before `clone` are not saved in the repository's configuration.
          GIT_TOKEN=${GIT_TOKEN//[[:space:]]/} GIT_TERMINAL_PROMPT=0 git -c http.followRedirects=false \
            -c 'credential.helper=!f() { printf "username=%s\npassword=%s\n" "$GIT_USER" "$GIT_TOKEN"; }; f' \
            clone --quiet ${branch:+"--branch=$branch"} -- "$GIT_SERVER/$repository" "$clone"
          mv -T "$clone" /workspace/repo
