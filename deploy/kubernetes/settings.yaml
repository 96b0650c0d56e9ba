# What every API and worker reads. The Secrets that go with it are in docs/operations.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: swishpress
data:
  SWISHPRESS_BROKER_URL: redis://redis:6379/0
  SWISHPRESS_STORE_URL: s3://your-bucket/swishpress
  AWS_REGION: us-east-1
