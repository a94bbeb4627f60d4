# One night, on a cluster that exists only for that night. Needs KubeRay.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: lookonce-nightly
spec:
  entrypoint: jobs/nightly.py
  shutdownAfterJobFinishes: true
  activeDeadlineSeconds: 79200
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          serviceAccountName: lookonce
          restartPolicy: Never
          containers:
            - name: ray
              image: my-registry/lookonce
              env:
                - { name: LOOKONCE_DEVICE, value: cuda }
                # The image's `all` would show this pod the GPUs of others on its node.
                - { name: NVIDIA_VISIBLE_DEVICES, value: void }
              resources:
                limits: { cpu: "2", memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        template:
          spec:
            serviceAccountName: lookonce
            restartPolicy: Never # or an idle pod that the autoscaler stops would start again
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray
                image: my-registry/lookonce
                resources:
                  limits: { cpu: "7", memory: 24Gi, nvidia.com/gpu: 1 }
      - groupName: cpu # for `--device cpu`, when no GPU is to be had
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        template:
          spec:
            serviceAccountName: lookonce
            restartPolicy: Never
            containers:
              - name: ray
                image: my-registry/lookonce
                env:
                  - { name: NVIDIA_VISIBLE_DEVICES, value: void }
                resources:
                  limits: { cpu: "8", memory: 16Gi }
