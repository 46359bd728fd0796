# What the target's and the drafter's pods share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  progressDeadlineSeconds: 3600 # the first start downloads the model
  template:
    spec:
      containers:
        - name: main
          env:
            - name: HF_TOKEN_PATH
              value: /run/secrets/hugging-face/token
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: hugging-face, mountPath: /run/secrets/hugging-face, readOnly: true}
      volumes:
        - name: models
          emptyDir: {}
        - name: hugging-face
          secret: {secretName: hugging-face, optional: true}
