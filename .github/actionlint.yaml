self-hosted-runner:
  labels: [mi300, mi355, h100]
