# `make demo`. All eight rows of step 7 are long, so no order of them fits the limit in one slice.
apiVersion: tuneguard.dev/v1alpha1
kind: FineTuneJob
metadata:
  name: demo
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, alpha: 32, dropout: 0}
  dataset:
    train: train.jsonl
    shuffle: false
  training:
    batchSize: 8
    learningRate: 2e-3
    saveSteps: 3
    tokenBudget: 2048  # too large on purpose: left out, it would be fitted to the memory
    args: {activation_checkpointing: false}
  deviceMemoryLimit: 1400Mi
  recovery:
    rehearse: false  # or the OOM would be met and answered before step 1
  env:
    # The limit is sized for a CPU.
    - {name: CUDA_VISIBLE_DEVICES, value: ""}
