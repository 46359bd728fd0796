# A component: TLS and an API key for clients, and mutual TLS between the services.
# It needs the secrets orchestrator-tls, target-tls and draft-tls (each with tls.crt, tls.key and ca.crt), and api-key.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: orchestrator
    behavior: merge
    literals:
      - DRAFTWIRE_SSL_CERTFILE=/tls/tls.crt
      - DRAFTWIRE_SSL_KEYFILE=/tls/tls.key
      - DRAFTWIRE_SERVICE_CERTFILE=/tls/tls.crt
      - DRAFTWIRE_SERVICE_KEYFILE=/tls/tls.key
      - DRAFTWIRE_SERVICE_CA_CERTS=/tls/ca.crt
  - name: target
    behavior: merge
    envs: [service.env]
  - name: draft
    behavior: merge
    envs: [service.env]

patches:
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            containers:
              - name: main
                volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: orchestrator}
      spec:
        template:
          spec:
            volumes: [{name: tls, secret: {secretName: orchestrator-tls}}]
            containers:
              - name: main
                env: [{name: DRAFTWIRE_API_KEY, valueFrom: {secretKeyRef: {optional: false}}}]
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: target}
      spec:
        template:
          spec:
            volumes: [{name: tls, secret: {secretName: target-tls}}]
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: draft}
      spec:
        template:
          spec:
            volumes: [{name: tls, secret: {secretName: draft-tls}}]
