# shellcheck shell=bash disable=SC2034 # seed.sh and shell-init.sh use the list.
# The variables with which images point package managers at the root file system, each with the directory in the home
# directory that replaces a read-only value. A parent directory precedes its children.
__package_directories=(
  XDG_CACHE_HOME=.cache
  CARGO_HOME=.cargo
  GOPATH=go GOMODCACHE=go/pkg/mod GOCACHE=.cache/go-build
  GEM_HOME=.gem BUNDLE_APP_CONFIG=.gem
  GRADLE_USER_HOME=.gradle
  NPM_CONFIG_CACHE=.npm npm_config_cache=.npm YARN_CACHE_FOLDER=.cache/yarn DENO_DIR=.cache/deno
  PIP_CACHE_DIR=.cache/pip UV_CACHE_DIR=.cache/uv
)
