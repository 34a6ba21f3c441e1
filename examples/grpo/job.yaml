# Teaches a small model to get sums right, from a reward that checks its answers. It needs no GPU:
#
#   tuneguard run examples/grpo/job.yaml --output runs/sums
apiVersion: tuneguard.dev/v1alpha1
kind: FineTuneJob
metadata: {name: sums}
spec:
  method: grpo
  rewards: [rewards.py:correct]
  model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  lora: {r: 16}
  dataset: {train: train.jsonl, eval: eval.jsonl}
  training:
    batchSize: 4
    learningRate: 3.0e-4
    args: {num_generations: 8, max_completion_length: 24, num_generations_eval: 4, eval_on_start: true}
