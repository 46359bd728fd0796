# Headless: the name resolves to every ready pod, and each orchestrator routes among them itself.
apiVersion: v1
kind: Service
metadata:
  name: draft
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: draft}
  ports:
    - {name: grpc, port: 50052}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: draft
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: draft}
  template:
    metadata:
      labels: {app.kubernetes.io/component: draft}
    spec:
      containers:
        - name: main
          image: draftwire-service
          command: [draftwire-draft, serve]
          envFrom:
            - configMapRef: {name: draft}
          resources:
            requests: {cpu: "2", memory: 5Gi}
