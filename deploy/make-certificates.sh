#!/bin/sh
# Makes a private authority in DIR, unless one is there, and a year's certificate in DIR/NAME for each NAME.
# A certificate is valid for its NAME and for the host names or addresses after it, for serving and as a client.
set -eu
[ $# -ge 2 ] || { echo "usage: $0 DIR NAME[,HOST...]..." >&2; exit 2; }
dir=$1
shift

new_certificate() {
  openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc \
    -addext subjectKeyIdentifier=hash "$@"
}

# DIR keeps this host's other users out. A container mounts one folder below it, and reads it as a user of its own.
if [ ! -d "$dir" ]; then
  mkdir -p "$dir"
  echo "*" >"$dir/.gitignore"
fi
chmod 700 "$dir"

if [ ! -f "$dir/ca.key" ]; then
  new_certificate -days 3650 -subj "/CN=Draftwire authority" -keyout "$dir/ca.key" -out "$dir/ca.crt" \
    -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
fi

for hosts in "$@"; do
  name=${hosts%%,*}
  alternatives=$(echo "$hosts" | tr , '\n' | sed -E 's/^([0-9.]+|.*:.*)$/IP:&/; t; s/^/DNS:/' | paste -sd, -)
  mkdir -p "$dir/$name"
  new_certificate -days 365 -subj "/CN=$name" -keyout "$dir/$name/tls.key" -out "$dir/$name/tls.crt" \
    -CA "$dir/ca.crt" -CAkey "$dir/ca.key" -addext "subjectAltName=$alternatives" \
    -addext authorityKeyIdentifier=keyid -addext extendedKeyUsage=serverAuth,clientAuth
  cp "$dir/ca.crt" "$dir/$name/"
  chmod -R a+rX "$dir/$name"
done
