# Replicas share one volume. The first to start converts; the others wait for it, and later starts take seconds.
# The image is vLLM's with `pip install '/path/to/ckptfix[forward]'` on top, which also installs the plugin.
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
      initContainers:
        - name: convert
          image: vllm-with-ckptfix
          command: [ckptfix, convert, /models/export, /models/served, --gpu, h100, --force]
          resources:
            limits: {cpu: "4", memory: 4Gi}
          volumeMounts:
            - {name: models, mountPath: /models}
        - name: expect
          image: vllm-with-ckptfix
          command: [ckptfix, probe, /models/served, --save, /probe/expected.json]
          resources:
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: probe, mountPath: /probe}
      containers:
        - name: vllm
          image: vllm-with-ckptfix
          # As convert printed it. Copy any flag that it adds for your deployment.
          command: [vllm, serve, /models/served]
          ports:
            - containerPort: 8000
          resources:
            limits: {nvidia.com/gpu: 1}
          # The pod gets no traffic until the server gives the right numbers, nor after it stops doing so.
          readinessProbe:
            exec:
              command: [ckptfix, probe, "http://127.0.0.1:8000", --expected, /probe/expected.json]
            periodSeconds: 60
            timeoutSeconds: 50
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: probe, mountPath: /probe, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
        - name: probe
          emptyDir: {}
