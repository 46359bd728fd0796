# The API key guards only the orchestrator, so nothing else may reach the two services.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: model-services
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: draftwire}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [target, draft]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: orchestrator}
    - ports:
        - port: 50059
