apiVersion: apps/v1
kind: Deployment
metadata:
  name: pd-router
spec:
  replicas: 2
  minReadySeconds: 30 # Cached DNS answers may hide a new router from some nodes for this long.
  selector:
    matchLabels: {app.kubernetes.io/component: router}
  template:
    metadata:
      labels: {app.kubernetes.io/component: router}
    spec:
      containers:
        - name: pd
          image: pd
          args: [router]
          ports:
            - {name: control, containerPort: 8001}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          lifecycle:
            # SIGTERM closes the router's port, and proxies take a while to stop sending there.
            preStop:
              exec: {command: [sleep, "10"]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pd-router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: router}
---
# Clients reach the API through this Service.
apiVersion: v1
kind: Service
metadata:
  name: pd
spec:
  selector: {app.kubernetes.io/component: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Nodes find the routers through this Service, whose name resolves to every router's address.
apiVersion: v1
kind: Service
metadata:
  name: pd-routers
spec:
  clusterIP: None
  # A router is not ready until a decode node has joined it, and one that is stopping still needs its nodes.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: router}
  ports:
    - {name: control, port: 8001, targetPort: control}
