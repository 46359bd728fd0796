apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - orchestrator.yaml
  - target.yaml
  - draft.yaml
  - network-policy.yaml

labels:
  - pairs:
      app.kubernetes.io/name: draftwire
    includeSelectors: true

# Any flag, as DRAFTWIRE_<FLAG>. A change gives the map a new name, which restarts its pods.
configMapGenerator:
  - name: orchestrator
    literals:
      - DRAFTWIRE_TARGET=target:50051
      - DRAFTWIRE_DRAFT=draft:50052
      - DRAFTWIRE_LISTEN=0.0.0.0:50050
      - DRAFTWIRE_HTTP=0.0.0.0:8000
  - name: target
    literals:
      - DRAFTWIRE_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct
      - DRAFTWIRE_LISTEN=0.0.0.0:50051
      - DRAFTWIRE_THREADS=4
  - name: draft
    literals:
      - DRAFTWIRE_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      - DRAFTWIRE_LISTEN=0.0.0.0:50052
      - DRAFTWIRE_THREADS=2

patches:
  - path: pod.yaml
    target:
      kind: Deployment
  - path: model-pod.yaml
    target:
      kind: Deployment
      name: target|draft
  # Longer than a target's --drain-seconds: the streams of a model that is being replaced can finish nowhere else.
  - patch: '[{"op": "replace", "path": "/spec/template/spec/terminationGracePeriodSeconds", "value": 615}]'
    target:
      kind: Deployment
      name: target
