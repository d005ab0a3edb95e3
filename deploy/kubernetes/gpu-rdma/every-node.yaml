apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # There may be no spare GPU for one more pod.
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # Kubernetes gives an added capability to root alone.
      securityContext:
        runAsNonRoot: false
        runAsUser: 0
        fsGroup: 0 # pd refuses a cache on a kept volume that the group of another user can write to.
      containers:
        - name: pd
          resources:
            limits:
              nvidia.com/gpu: 1
              rdma/hca_shared_devices_a: 1 # the name that your RDMA device plugin advertises
          securityContext:
            capabilities: {add: [IPC_LOCK]} # RDMA pins the KV pool.
