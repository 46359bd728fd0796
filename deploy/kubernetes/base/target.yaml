# Headless: the name resolves to every ready pod, and each orchestrator routes among them itself.
apiVersion: v1
kind: Service
metadata:
  name: target
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: target}
  ports:
    - {name: grpc, port: 50051}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: target
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: target}
  template:
    metadata:
      labels: {app.kubernetes.io/component: target}
    spec:
      containers:
        - name: main
          image: draftwire-service
          command: [draftwire-target, serve]
          envFrom:
            - configMapRef: {name: target}
          resources:
            requests: {cpu: "4", memory: 9Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: target
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: target}
