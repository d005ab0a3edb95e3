# (umask 077; echo "PD_SECRET=$(openssl rand -hex 32)" > deploy/kubernetes/base/secrets.env)
# kubectl apply --kustomize deploy/kubernetes/base

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [router.yaml, prefill.yaml, decode.yaml]

images:
  - name: pd
    newName: registry.example.com/pd
    newTag: 0.1.0

configMapGenerator:
  - name: pd
    literals:
      - PD_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - PD_HOST=0.0.0.0
      - PD_CLUSTER_HOST=0.0.0.0
      - PD_ROUTER=pd-routers:8001
      - PD_DRAIN_TIMEOUT=300
      - PD_LOG_FORMAT=json

secretGenerator:
  - name: pd
    envs: [secrets.env]

labels:
  - pairs: {app.kubernetes.io/name: pd}
    includeSelectors: true

patches:
  - path: every-pod.yaml
    target: {kind: Deployment}
