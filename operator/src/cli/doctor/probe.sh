# shellcheck shell=bash
# Runs in doctor's probe Pod. It uses bash builtins only, because the image may have no other program.
# Arguments: POLICY_TIMEOUT_SECONDS CANARY_ADDRESS [API_ADDRESS...], with each address as HOST/PORT.
policy_timeout=$1 canary_address=$2
shift 2

can_connect() { # TIMEOUT_SECONDS HOST/PORT
  read -rt "$1" _ < <({ : <>"/dev/tcp/$2" && echo; } 2>/dev/null)
}

echo "bash=$BASH_VERSION"
# Until the network plugin has applied the NetworkPolicy, the Pod can reach an API that the policy forbids.
while ((SECONDS < policy_timeout)) && can_connect 1 "$canary_address"; do
  read -rt 0.2 <> <(:)
done
for address; do
  if can_connect 10 "$address"; then
    echo "api=$address"
    exit
  fi
done
while read -r key name_server _; do
  [[ $key == nameserver ]] || continue
  can_connect 2 "$name_server/53" || echo "unreachable_name_server=$name_server"
  break
done </etc/resolv.conf
exit 0
