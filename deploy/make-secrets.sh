#!/usr/bin/env bash
# Creates the namespace and the three Secrets that the manifests name, in kubectl's current context.
# Run again, it renews the certificates and keeps the authorities and tokens that DIR holds.
set -euo pipefail

if [[ $# == 0 || $1 == -* ]]; then
  echo "usage: [NAMESPACE=ebb] $0 DIR [DNS name that clients use]..." >&2
  exit 2
fi
dir=$1 namespace=${NAMESPACE:-ebb}
shift

# New authorities in place of a running cluster's would cut its members off from each other.
existing=$(kubectl get secret ebb-cluster-tls -n "$namespace" --ignore-not-found -o name)
if [[ -n $existing && ! -f $dir/cluster-ca.key ]]; then
  echo "$0: $namespace has Secrets that were not made in $dir; give the directory that made them" >&2
  exit 1
fi

umask 077
mkdir -p "$dir"
echo '*' >"$dir/.gitignore"

# issue NAME USAGES ALT_NAMES: a certificate for a year, from an authority that signs no other.
issue() {
  local name=$1 file=$dir/$1 key=(-algorithm EC -pkeyopt ec_paramgen_curve:P-256)
  if [[ ! -f $file-ca.crt ]]; then
    openssl genpkey "${key[@]}" -out "$file-ca.key"
    openssl req -x509 -key "$file-ca.key" -subj "/CN=Ebb $name authority" -days 3650 \
      -addext keyUsage=critical,keyCertSign -out "$file-ca.crt"
  fi
  openssl genpkey "${key[@]}" -out "$file.key"
  openssl req -new -key "$file.key" -subj "/CN=Ebb $name" |
    openssl x509 -req -CA "$file-ca.crt" -CAkey "$file-ca.key" -days 365 -out "$file.crt" \
      -set_serial "0x$(openssl rand -hex 16)" \
      -extfile <(printf '%s\n' keyUsage=critical,digitalSignature "extendedKeyUsage=$2" "subjectAltName=$3")
}

names=DNS:ebb
for name in "ebb.$namespace"{,.svc,.svc.cluster.local} "$@"; do
  names+=,DNS:$name
done
issue public serverAuth "$names"
issue cluster serverAuth,clientAuth DNS:ebb-cluster

if [[ ! -f $dir/tokens.toml ]]; then
  for role in admin writer reader; do
    openssl rand -hex 24 >"$dir/$role.token"
    printf '[[tokens]]\nname = "%s"\ntoken = "%s"\nrole = "%s"\n\n' "$role" "$(<"$dir/$role.token")" "$role"
  done >"$dir/tokens.toml"
fi

# On the server's side, so that no annotation holds a second copy of a Secret.
put() {
  kubectl create "$@" --dry-run=client -o yaml | kubectl apply --server-side -f -
}

put_certificate() {
  put secret generic "$1" -n "$namespace" --type kubernetes.io/tls --from-file "tls.crt=$dir/$2.crt" \
    --from-file "tls.key=$dir/$2.key" --from-file "ca.crt=$dir/$2-ca.crt"
}

put namespace "$namespace"
put_certificate ebb-tls public
put_certificate ebb-cluster-tls cluster
put secret generic ebb-tokens -n "$namespace" --from-file "$dir/tokens.toml"
