apiVersion: v2
name: lorakeet
description: Serves many LoRA fine-tunes of one model from one copy of its weights.
version: 0.1.0
kubeVersion: ">=1.27.0-0"  # for gRPC probes
