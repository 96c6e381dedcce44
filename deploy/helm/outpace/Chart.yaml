apiVersion: v2
name: outpace
description: An egress gateway that keeps calls to third-party APIs inside their limits
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
