# A tag v<version> publishes the images, the chart, the binaries and their SBOMs.
# It needs the variables REGISTRY (a host and a path) and REGISTRY_USER, and the secret REGISTRY_PASSWORD.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.check.outputs.version }}
    steps:
      - uses: actions/checkout@v7
      - id: check
        name: Check that the tag, the crates and the chart have the same version
        env:
          REGISTRY: ${{ vars.REGISTRY }}
        run: |
          : "${REGISTRY:?set the repository variable REGISTRY}"
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" Cargo.toml
          grep -Fx "version: $version" charts/sandbox-operator/Chart.yaml
          grep -Fx "appVersion: $version" charts/sandbox-operator/Chart.yaml
          echo "version=$version" >>"$GITHUB_OUTPUT"

  test:
    needs: version
    uses: ./.github/workflows/test.yaml

  advisories:
    uses: ./.github/workflows/advisories.yaml

  binaries:
    needs: version
    strategy:
      matrix:
        include:
          - {platform: linux-amd64, runner: ubuntu-24.04}
          - {platform: linux-arm64, runner: ubuntu-24.04-arm}
          - {platform: darwin-amd64, runner: macos-15-intel}
          - {platform: darwin-arm64, runner: macos-15}
    runs-on: ${{ matrix.runner }}
    env:
      PLATFORM: ${{ matrix.platform }}
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/actions/rust
      - name: Build and archive the binaries
        run: |
          programs=(sandbox-operator)
          if [[ $PLATFORM == linux-* ]]; then programs+=(sandbox-runner); fi
          cargo build --locked --release "${programs[@]/#/--package=}"
          mkdir dist
          for program in "${programs[@]}"; do
            cp "target/$(rustc --print host-tuple)/release/$program" dist/
            "dist/$program" --version
          done
          ln -s sandbox-operator dist/kubectl-sandbox
          cp LICENSE NOTICE dist/
          if [[ $PLATFORM == linux-* ]]; then
            mkdir dist/glibc
            cp /usr/share/doc/libc6/copyright /usr/share/common-licenses/LGPL-2.1 dist/glibc/
          fi
          tar -czf "sandbox-operator-$VERSION-$PLATFORM.tar.gz" -C dist .
      - uses: actions/upload-artifact@v4
        with:
          name: binaries-${{ matrix.platform }}
          path: "*.tar.gz"

  publish:
    needs: [version, test, advisories, binaries]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      IMAGE: ${{ vars.REGISTRY }}/sandbox-operator
      VERSION: ${{ needs.version.outputs.version }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v4
        with:
          pattern: binaries-*
          merge-multiple: true
          path: release
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: azure/setup-helm@v4
      - id: syft
        uses: anchore/sbom-action/download-syft@v0

      - name: Log in
        env:
          USER_NAME: ${{ vars.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$USER_NAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$USER_NAME" --password-stdin <<<"$PASSWORD"

      - name: Build the images from the released binaries, and push them
        run: |
          for arch in amd64 arm64; do
            rm -rf dist && mkdir dist
            tar -xzf "release/sandbox-operator-$VERSION-linux-$arch.tar.gz" -C dist
            docker buildx build --push --platform "linux/$arch" --build-arg BINARIES=prebuilt \
              --target operator --tag "$IMAGE:$VERSION-$arch" .
          done
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION"-{amd64,arm64}
          docker buildx build --push --platform linux/amd64,linux/arm64 --target sandbox --tag "$IMAGE-sandbox:$VERSION" .

      - name: Push the chart, and render it as one file
        run: |
          sed -i "s|^  repository: sandbox-operator$|  repository: $IMAGE|" charts/sandbox-operator/values.yaml
          helm package charts/sandbox-operator --destination release
          helm push "release/sandbox-operator-$VERSION.tgz" "oci://$REGISTRY/charts"
          helm template sandbox-operator "release/sandbox-operator-$VERSION.tgz" \
            --namespace sandbox-operator --set createNamespace=true >release/sandbox-operator.yaml
          grep -F "image: \"$IMAGE:$VERSION\"" release/sandbox-operator.yaml

      - name: Write the SBOMs
        env:
          SYFT: ${{ steps.syft.outputs.cmd }}
        run: |
          "$SYFT" scan file:Cargo.lock --output "spdx-json=release/sandbox-operator-$VERSION.spdx.json"
          for arch in amd64 arm64; do
            "$SYFT" scan "registry:$IMAGE-sandbox:$VERSION" --platform "linux/$arch" \
              --output "spdx-json=release/sandbox-image-$VERSION-$arch.spdx.json"
          done

      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          for image in "$IMAGE" "$IMAGE-sandbox"; do
            digest=$(docker buildx imagetools inspect "$image:$VERSION" --format '{{json .Manifest}}' | jq -r .digest)
            echo "- \`$image:$VERSION@$digest\`"
          done >notes.md
          (cd release && sha256sum -- *) >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file notes.md release/* SHA256SUMS
