# The images and the settings below are yours to fill in. docs/deploy.md has the steps, and the two secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: inkmill  # autoscaler.yaml's URL names it too
resources: [namespace.yaml, redis.yaml, cache.yaml, api.yaml, worker.yaml, autoscaler.yaml]

images:
  - {name: inkmill-api, newName: registry.example.com/inkmill-api, newTag: 0.2.0}
  - {name: inkmill-worker, newName: registry.example.com/inkmill-worker, newTag: 0.2.0}

# The map's name carries a hash of its contents, so a changed setting rolls the pods.
configMapGenerator:
  - name: inkmill-settings
    literals:
      - INKMILL_MODEL=Qwen/Qwen-Image-2.1
      - INKMILL_STORE=s3://your-bucket/inkmill
      - AWS_DEFAULT_REGION=us-east-1
