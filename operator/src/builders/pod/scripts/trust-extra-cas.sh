# shellcheck shell=sh
# Most programs accept one CA file in place of the system's, so the bundle must hold both the system's and the extra
# certificates. Its name starts with a dot, so that `rm /tmp/*` does not delete it.
bundle=/tmp/.ca-bundle.pem
for file in "${SSL_CERT_FILE-}" /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem /run/sandbox-cas/extra.pem; do
  [ ! -r "$file" ] || { cat "$file" && echo; }
done >"$bundle"
for name in SSL_CERT_FILE CURL_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS AWS_CA_BUNDLE; do
  __is_user_variable "$name" || export "$name=$bundle"
done
