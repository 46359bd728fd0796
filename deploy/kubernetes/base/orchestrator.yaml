apiVersion: v1
kind: Service
metadata:
  name: draftwire
spec:
  selector: {app.kubernetes.io/component: orchestrator}
  ports:
    - {name: grpc, port: 50050}
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orchestrator
spec:
  replicas: 2
  progressDeadlineSeconds: 3600 # it is ready only once a target is
  selector:
    matchLabels: {app.kubernetes.io/component: orchestrator}
  template:
    metadata:
      labels: {app.kubernetes.io/component: orchestrator}
    spec:
      containers:
        - name: main
          image: draftwire-orchestrator
          command: [draftwire, serve]
          envFrom:
            - configMapRef: {name: orchestrator}
          env:
            - name: DRAFTWIRE_API_KEY
              valueFrom:
                secretKeyRef: {name: api-key, key: key, optional: true}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
