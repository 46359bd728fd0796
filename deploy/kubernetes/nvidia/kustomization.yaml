# A component: each target on an NVIDIA GPU. This has not run on a GPU.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: target
    behavior: merge
    literals:
      - DRAFTWIRE_DEVICE=cuda

patches:
  - target: {kind: Deployment, name: target}
    patch: |
      # The service image, built with --build-arg TORCH_BUILD=cuda.
      - op: replace
        path: /spec/template/spec/containers/0/image
        value: draftwire-service-cuda
      - op: add
        path: /spec/template/spec/containers/0/resources/limits
        value: {nvidia.com/gpu: 1}
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      # GKE mounts the driver here, and leaves it to the pod to look. Elsewhere the folder is absent, and does no harm.
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
      # A new pod gets the GPU of an old one, so a rollout needs none to spare.
      - op: add
        path: /spec/strategy
        value: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
