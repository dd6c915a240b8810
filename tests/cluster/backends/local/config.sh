# shellcheck shell=bash disable=SC2154 # `cluster` and local.sh set the variables.
# Writes the local cluster's credentials and configuration files to the current directory.

write_credentials() {
  local key_flags=(-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30)
  local leaf_flags=("${key_flags[@]}" -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE)
  local alternative_names=DNS:kubernetes,DNS:kubernetes.default,DNS:kubernetes.default.svc
  alternative_names+=,DNS:kubernetes.default.svc.cluster.local,IP:10.96.0.1,IP:$node_ip
  openssl req "${key_flags[@]}" -subj /CN=test-cluster -keyout ca.key -out ca.crt
  openssl req "${leaf_flags[@]}" -subj /CN=server -addext "subjectAltName=$alternative_names" -keyout server.key -out server.crt
  openssl req "${leaf_flags[@]}" -subj /O=system:masters/CN=apiserver -keyout client.key -out client.crt
  openssl ecparam -name prime256v1 -genkey -noout -out sa.key
  local file user group token
  while read -r file user group; do
    token=$(openssl rand -hex 16)
    echo "$token,$user,$user${group:+,$group}" >>tokens.csv
    cat >"$file.conf" <<END
apiVersion: v1
kind: Config
current-context: local
contexts: [{name: local, context: {cluster: local, user: local}}]
clusters: [{name: local, cluster: {server: "https://$node_ip:6443", certificate-authority-data: $(base64 -w0 ca.crt)}}]
users: [{name: local, user: {token: "$token"}}]
END
  done <<END
admin admin system:masters
controller system:kube-controller-manager
scheduler system:kube-scheduler
proxy system:kube-proxy
kubelet system:node:node system:nodes
END
}

write_node_config() {
  cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "$node_tools_directory/conda/lib/cni", conf_dir = "$state_directory/cni" }
END
  mkdir cni
  cat >cni/bridge.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0",
 "isDefaultGateway": true, "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/16"}}]}
END
  cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: $state_directory/ca.crt}}
tlsCertFile: $state_directory/server.crt
tlsPrivateKeyFile: $state_directory/server.key
clusterDNS: [$node_ip]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
maxPods: 250
oomScoreAdj: 0
failSwapOn: false
failCgroupV1: false
evictionHard: {memory.available: "0%", nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
END
  cat >Corefile <<END
cluster.local {
  bind $node_ip
  kubernetes {
    kubeconfig $state_directory/admin.conf local
  }
}
END
}
