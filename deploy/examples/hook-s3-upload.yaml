# After each run, uploads the files in /workspace/outputs to S3-compatible storage, under the session's id.
# The agent never sees the credentials, which need only PutObject. The maximum file size is 5 GB.
#
#   kubectl -n agents create secret generic s3 --from-file=AWS_ACCESS_KEY_ID --from-file=AWS_SECRET_ACCESS_KEY
apiVersion: sandbox-operator.dev/v1alpha1
kind: SelfHostedEnvironment
metadata:
  name: with-uploads
  namespace: agents
spec:
  environmentId: env_0123
  environmentKeySecretRef: {name: coding}
  hooks:
    env:
      - {name: BUCKET_URL, value: "https://my-bucket.s3.us-east-1.amazonaws.com"}
      - {name: AWS_REGION, value: us-east-1}
    envFrom:
      - secretRef: {name: s3}
    afterRun:
      timeout: 5m
      command:
        - python3
        - -Ic
        - |
          import os, stat, subprocess, sys
          from urllib.parse import quote

          def put_object(file, path):
              key = quote(os.environ["SESSION_ID"], safe="") + "/" + quote(os.fsencode(path))
              return subprocess.run([
                  "curl", "--silent", "--show-error", "--fail", "--retry", "3", "--output", "/dev/null",
                  "--aws-sigv4", f"aws:amz:{os.environ['AWS_REGION']}:s3",
                  "--variable", "%AWS_ACCESS_KEY_ID", "--variable", "%AWS_SECRET_ACCESS_KEY",
                  "--expand-user", "{{AWS_ACCESS_KEY_ID:trim}}:{{AWS_SECRET_ACCESS_KEY:trim}}",
                  "--upload-file", "/dev/stdin", f"{os.environ['BUCKET_URL']}/{key}",
              ], stdin=file).returncode == 0

          def upload_tree(parent_fd, name, path):
              """Returns the paths that failed."""
              # The agent controls these entries. A symlink could point to this container's credentials, and
              # reading a FIFO would block forever. So open each entry relative to parent_fd without following
              # symlinks, and check the file type of the opened descriptor.
              try:
                  entry_fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent_fd)
              except FileNotFoundError:
                  return []
              try:
                  mode, fd_path = os.fstat(entry_fd).st_mode, f"/proc/self/fd/{entry_fd}"
                  if stat.S_ISDIR(mode):
                      return [
                          failed_path
                          for child in os.listdir(fd_path)
                          for failed_path in upload_tree(entry_fd, child, os.path.join(path, child))
                      ]
                  if stat.S_ISREG(mode):
                      with open(fd_path, "rb") as file:
                          return [] if put_object(file, path or name) else [path]
                  print(f"skipped {path or name!a}: neither a file nor a directory")
                  return []
              except PermissionError:
                  return [path]
              finally:
                  os.close(entry_fd)

          if failed_paths := upload_tree(os.open("/workspace", os.O_PATH), "outputs", ""):
              sys.exit(f"{len(failed_paths)} not uploaded, such as {failed_paths[0]!a}")
