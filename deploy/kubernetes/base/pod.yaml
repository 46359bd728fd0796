# What the three programs' pods share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a service named draftwire would set DRAFTWIRE_* variables
      terminationGracePeriodSeconds: 35 # longer than the pause below and --drain-seconds together
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: main
          env:
            # The kubelet's gRPC probes cannot speak TLS, so they get a port of their own.
            - name: DRAFTWIRE_HEALTH_LISTEN
              value: 0.0.0.0:50059
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          # "liveness" is served from the start, so a download of any length never gets the pod killed.
          startupProbe:
            grpc: {port: 50059, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            grpc: {port: 50059, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 50059}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"] # new calls still come until the pod's address has been withdrawn
