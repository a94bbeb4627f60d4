# Starts rayjob.yaml every night and waits for it, so that `Forbid` covers the whole run:
#   kubectl create configmap lookonce-rayjob --from-file=infra/kubernetes/rayjob.yaml
#   kubectl apply -f infra/kubernetes/cronjob.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: lookonce-nightly
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 82800
      template:
        spec:
          serviceAccountName: lookonce-scheduler
          restartPolicy: Never
          volumes:
            - name: rayjob
              configMap: { name: lookonce-rayjob }
          containers:
            - name: start-and-wait
              image: alpine/kubectl
              volumeMounts:
                - { name: rayjob, mountPath: /rayjob }
              command:
                - sh
                - -ec
                - |
                  kubectl delete rayjob/lookonce-nightly --ignore-not-found
                  kubectl create -f /rayjob/rayjob.yaml
                  while sleep 30; do
                    case "$(kubectl get rayjob/lookonce-nightly -o jsonpath='{.status.jobDeploymentStatus}/{.status.jobStatus}')" in
                      Complete/SUCCEEDED) exit 0 ;;
                      Complete/* | Failed/* | ValidationFailed/*) exit 1 ;;
                    esac
                  done
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lookonce
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/lookonce # has iam-policy.json
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lookonce-scheduler
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lookonce-scheduler
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, delete, get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lookonce-scheduler
subjects:
  - { kind: ServiceAccount, name: lookonce-scheduler }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: lookonce-scheduler }
