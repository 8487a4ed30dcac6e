# `kubectl apply -f rayjob.yaml` has KubeRay start a cluster, train on it and remove it.
# Supply an image in which `pip install ".[vllm]"` was run, and a ReadWriteMany claim called verl-ext-runs.
# Applying it again resumes the run. TransferQueue has no authentication: keep the pods on a trusted network.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dapo-7b
spec:
  entrypoint: python -m recipes.dapo experiment=dapo_7b_one_node trainer.default_local_dir=/runs/dapo_7b
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      HF_HOME: /runs/huggingface
      HF_HUB_DISABLE_TELEMETRY: "1"
      VLLM_NO_USAGE_STATS: "1"
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: registry.example.com/verl-ext:latest
              resources:
                limits: { cpu: 8, memory: 32Gi }
              volumeMounts:
                - { name: runs, mountPath: /runs }
          volumes:
            - { name: runs, persistentVolumeClaim: { claimName: verl-ext-runs } }
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1 # trainer.nnodes plus actor_rollout_ref.rollout.nnodes
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: registry.example.com/verl-ext:latest
                resources:
                  limits: { cpu: 64, memory: 512Gi, nvidia.com/gpu: 8 }
                volumeMounts:
                  - { name: runs, mountPath: /runs }
            volumes:
              - { name: runs, persistentVolumeClaim: { claimName: verl-ext-runs } }
