apiVersion: apps/v1
kind: Deployment
metadata:
  name: pd-prefill
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
  template:
    metadata:
      labels: {app.kubernetes.io/component: prefill}
    spec:
      containers:
        - name: pd
          image: pd
          args: [prefill, --status-port, "8000"]
          resources:
            limits: {cpu: "2", memory: 4Gi} # A node sizes its threads and its KV pool from these.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pd-prefill
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: prefill}
