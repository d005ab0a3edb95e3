apiVersion: apps/v1
kind: Deployment
metadata:
  name: pd-decode
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
  template:
    metadata:
      labels: {app.kubernetes.io/component: decode}
    spec:
      containers:
        - name: pd
          image: pd
          args: [decode, --status-port, "8000", --kv-port, "8002"]
          ports:
            - {name: kv-control, containerPort: 8002}
            - {name: kv-tcp, containerPort: 8003}
            - {name: kv-ucx, containerPort: 8004}
          resources:
            limits: {cpu: "2", memory: 4Gi} # A node sizes its threads and its KV pool from these.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pd-decode
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: decode}
