#!/bin/bash
# Put everything cluster.sh needs into one directory. Nothing is installed
# system-wide: Debian packages are unpacked, so no service is ever started.
# Needs root, Debian 12 on x86-64, micromamba and fresh apt lists.
#
#   install-tools.sh TOOLS_DIR [--control-plane-only]
set -euo pipefail

[[ $# -ge 1 && ${2:---control-plane-only} == --control-plane-only ]] ||
  { echo "usage: $0 TOOLS_DIR [--control-plane-only]" >&2; exit 2; }
tools=$(realpath -m "$1")

packages=(etcd kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm)
[[ -n ${2:-} ]] || packages+=(kubernetes-node=1.34 runc coredns cni-plugins buildah)
action=create
[[ ! -d $tools/conda-meta ]] || action=install
micromamba "$action" -q -y -p "$tools" -c conda-forge "${packages[@]}"
[[ -z ${2:-} ]] || exit 0

scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
chmod 755 "$scratch"
install -d -o _apt "$scratch/debs"
(cd "$scratch/debs" && apt-get download -qq containerd busybox-static debootstrap netavark \
  nftables libnftables1 libnftnl11 libmnl0 libxtables12 libjansson4 libedit2)
for deb in "$scratch"/debs/*.deb; do dpkg -x "$deb" "$tools/deb"; done

ln -sf ../deb/usr/bin/{containerd,containerd-shim-runc-v2,ctr} "$tools/bin/"
cat > "$tools/bin/nft" <<'EOF'
#!/bin/sh
deb=$(dirname "$0")/../deb
LD_LIBRARY_PATH=$deb/usr/lib/x86_64-linux-gnu exec "$deb/usr/sbin/nft" "$@"
EOF
chmod +x "$tools/bin/nft"

# Root file system of the stand-in for the python image.
if [[ ! -f $tools/python-rootfs.tar ]]; then
  root=$scratch/rootfs
  DEBOOTSTRAP_DIR=$tools/deb/usr/share/debootstrap unshare --mount --pid --fork --mount-proc \
    sh -c 'mount --no-mtab -t tmpfs tmpfs /run && exec "$@"' - \
    "$tools/deb/usr/sbin/debootstrap" --variant=minbase \
    --include=python3-pip,python3-venv,python-is-python3 bookworm "$root" \
    > "$tools/debootstrap.log" 2>&1 || { tail "$tools/debootstrap.log" >&2; exit 1; }
  rm -rf "$root"/usr/lib/python3*/EXTERNALLY-MANAGED "$root"/var/cache/apt/archives/*.deb \
    "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,locale,man}/*
  tar -C "$root" --exclude='./dev/*' -cf "$tools/python-rootfs.part" .
  mv "$tools/python-rootfs.part" "$tools/python-rootfs.tar"
fi

# For the stand-in for the postgres image, where it will be at /opt/postgresql.
[[ -x $tools/postgresql/bin/postgres ]] ||
  micromamba create -q -y -p "$tools/postgresql" --relocate-prefix /opt/postgresql \
    -c conda-forge postgresql=18
