# Replicas share one volume. The first to start converts; the others wait for it, and later starts convert nothing.
# The image is built from the project's Dockerfile, and its entry point is `ckptfix serve`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpt-oss
spec:
  replicas: 2
  selector:
    matchLabels: {app: gpt-oss}
  template:
    metadata:
      labels: {app: gpt-oss}
    spec:
      containers:
        - name: vllm
          image: vllm-with-ckptfix
          args:
            - /models/export
            - --cache=/models/ckptfix
            - --ready-file=/tmp/ready
            - --
            # From here on, the flags of your `vllm serve` line.
            - --served-model-name=gpt-oss
            - --max-model-len=8192
          ports:
            - containerPort: 8000
          resources:
            limits: {nvidia.com/gpu: 1}
          # The pod gets no traffic until the server has given the right numbers. A wrong one ends the container.
          readinessProbe:
            exec:
              command: [test, -e, /tmp/ready]
            periodSeconds: 5
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: shared-memory
          emptyDir: {medium: Memory}
