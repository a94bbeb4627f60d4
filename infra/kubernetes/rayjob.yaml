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
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          serviceAccountName: lookonce
          containers:
            - name: ray
              image: my-registry/lookonce
              env:
                - { name: LOOKONCE_DEVICE, value: cuda }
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
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray
                image: my-registry/lookonce
                resources:
                  limits: { cpu: "7", memory: 24Gi, nvidia.com/gpu: 1 }
