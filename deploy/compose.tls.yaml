# TLS and an API key for clients, and mutual TLS between the services. deploy/make-certificates.sh makes the files.
#   CERTS=./certs DRAFTWIRE_API_KEY=... docker compose -f compose.yaml -f deploy/compose.tls.yaml up
x-service-tls: &service-tls
  DRAFTWIRE_SSL_CERTFILE: /tls/tls.crt
  DRAFTWIRE_SSL_KEYFILE: /tls/tls.key
  DRAFTWIRE_SSL_CA_CERTS: /tls/ca.crt

services:
  orchestrator:
    environment:
      DRAFTWIRE_API_KEY: ${DRAFTWIRE_API_KEY:?set it to the key that clients must present}
      DRAFTWIRE_SSL_CERTFILE: /tls/tls.crt
      DRAFTWIRE_SSL_KEYFILE: /tls/tls.key
      DRAFTWIRE_SERVICE_CERTFILE: /tls/tls.crt
      DRAFTWIRE_SERVICE_KEYFILE: /tls/tls.key
      DRAFTWIRE_SERVICE_CA_CERTS: /tls/ca.crt
    volumes: ["${CERTS:-./certs}/orchestrator:/tls:ro"]

  target:
    environment: *service-tls
    volumes: ["${CERTS:-./certs}/target:/tls:ro"]

  draft:
    environment: *service-tls
    volumes: ["${CERTS:-./certs}/draft:/tls:ro"]
