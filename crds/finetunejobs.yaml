# Generated from operator/tuneguard/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetunejobs.tuneguard.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: tuneguard.dev
  scope: Namespaced
  names:
    kind: FineTuneJob
    plural: finetunejobs
    singular: finetunejob
    shortNames:
    - ftj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
      priority: 0
    - name: Step
      type: integer
      jsonPath: .status.step
      priority: 0
    - name: Of
      type: integer
      jsonPath: .status.totalSteps
      priority: 0
    - name: Loss
      type: number
      jsonPath: .status.loss
      priority: 0
    - name: Attempt
      type: integer
      jsonPath: .status.attempt
      priority: 0
    - name: Last cause
      type: string
      jsonPath: .status.lastCause
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: A fine-tuning run that is relaunched from its last checkpoint, with a remedy, when it runs out of memory.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 253
          spec:
            properties:
              method:
                default: sft
                description: 'What the model learns from: examples (sft), pairs (dpo), good and bad answers (kto), rewards
                  for its own answers (grpo), inputs and outputs (seq2seq), or classes (classification). reward trains a reward
                  model on pairs. With script, your own code does the training.'
                enum:
                - sft
                - dpo
                - kto
                - grpo
                - reward
                - seq2seq
                - classification
                - script
                type: string
              rewards:
                items:
                  maxLength: 1024
                  minLength: 1
                  type: string
                maxItems: 32
                minItems: 1
                type: array
                description: 'For method: grpo, what scores the answers: Python functions, as FILE.py:NAME or MODULE:NAME,
                  and reward models, by folder or Hub id. Paths start where other relative paths do.'
              script:
                maxLength: 1024
                minLength: 1
                type: string
                description: 'For method: script, the Python file that each rank runs. Its path starts where other relative
                  paths do.'
              command:
                items:
                  type: string
                maxItems: 256
                minItems: 1
                type: array
                description: 'For method: script, in place of script: the program that each pod runs once, with no shell.
                  The image need not have Tuneguard.'
              args:
                default: []
                description: The arguments of the script or the command, as written.
                items:
                  type: string
                maxItems: 1024
                type: array
              model:
                properties:
                  name:
                    description: 'A Hub id, or a folder. It may be a LoRA adapter: a job that sets lora goes on training that
                      adapter, and any other job merges it into its base model first.'
                    maxLength: 1024
                    minLength: 1
                    type: string
                  revision:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The Hub revision: a branch, a tag or a hash. A resumed job keeps the revision that it started
                      with.'
                  dtype:
                    default: auto
                    description: The type of computation and of frozen weights. auto is bfloat16 on a GPU that has it, else
                      float32.
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    - float16
                    type: string
                  masterWeights:
                    default: true
                    description: Keep trainable weights in float32. Without it, a small learning rate leaves most bfloat16
                      weights unchanged.
                    type: boolean
                  quantization:
                    enum:
                    - 4bit
                    - 8bit
                    type: string
                    description: Load the frozen weights quantized, with bitsandbytes (QLoRA). 4bit is NF4, and fsdp can shard
                      it. Needs lora.
                  attnImplementation:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The attention implementation, such as sdpa or eager. Default: the model''s own choice.'
                  trustRemoteCode:
                    default: false
                    description: Run the Python code that comes with the model.
                    type: boolean
                  chatTemplate:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The chat template to train and export with: a Jinja file, or the folder or Hub id of a model
                      that has it.'
                  addTokens:
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 65536
                    minItems: 1
                    type: array
                    description: Tokens to add to the tokenizer. Their embeddings are trained and exported, with lora too.
                  problemType:
                    enum:
                    - single_label_classification
                    - multi_label_classification
                    - regression
                    type: string
                    description: 'For classification: what the labels are. Default: regression if any is a fraction, multi_label_classification
                      if they are lists, and otherwise single_label_classification.'
                required:
                - name
                type: object
                description: 'The model to start from. Required, except for method: script.'
              lora:
                properties:
                  r:
                    default: 16
                    description: The rank of the adapter.
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                  alpha:
                    default: 32
                    description: The adapter's output is scaled by alpha / r.
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                  dropout:
                    default: 0.05
                    description: Dropout on the adapter's input.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  targetModules:
                    default:
                    - all-linear
                    description: all-linear, or a list of the names of the modules to adapt, which may include all-linear.
                      Each name must match a module of the model.
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 256
                    minItems: 1
                    oneOf:
                    - enum:
                      - all-linear
                    - not:
                        maxItems: 0
                    x-kubernetes-preserve-unknown-fields: true
                  args:
                    type: object
                    description: Other options of peft's LoraConfig, such as use_dora, use_rslora and modules_to_save.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                description: 'Train a LoRA adapter. Absent: a full fine-tune.'
              dataset:
                properties:
                  train:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The rows to train on: a file, a folder, a glob, or a URL such as s3://BUCKET/PATH or hf://datasets/ORG/NAME.'
                  mix:
                    items:
                      properties:
                        train:
                          description: Where its rows are, in any form that dataset.train takes.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        weight:
                          default: 1
                          description: How many times it is seen in an epoch. 0.5 takes half of its rows, which the seed chooses.
                          exclusiveMinimum: true
                          maximum: 1000
                          type: number
                          minimum: 0
                        columns:
                          properties:
                            text:
                              maxLength: 1024
                              minLength: 1
                              type: string
                              description: The column that holds plain text.
                            prompt:
                              maxLength: 1024
                              minLength: 1
                              type: string
                              description: The column that holds the prompt.
                            completion:
                              maxLength: 1024
                              minLength: 1
                              type: string
                              description: The column that holds the answer to the prompt.
                            messages:
                              maxLength: 1024
                              minLength: 1
                              type: string
                              description: The column that holds a conversation.
                            chosen:
                              maxLength: 1024
                              minLength: 1
                              type: string
                              description: The column that holds the better answer of a pair.
                            rejected:
                              maxLength: 1024
                              minLength: 1
                              type: string
                              description: The column that holds the worse answer of a pair.
                            label:
                              maxLength: 1024
                              minLength: 1
                              type: string
                              description: The column that says whether the answer is good (kto), or holds the class, classes
                                or number to predict.
                          type: object
                          description: 'Its own names for columns. Default: dataset.columns.'
                        encoding:
                          maxLength: 1024
                          minLength: 1
                          type: string
                          description: 'The encoding of its text files. Default: dataset.encoding.'
                      required:
                      - train
                      type: object
                    maxItems: 64
                    minItems: 1
                    type: array
                    description: 'In place of train: several sources, each with a weight.'
                  maxRows:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: Read only the first so many rows of train, or of each source of mix.
                  eval:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: The rows to evaluate on, after each epoch and after the last step.
                  evalFraction:
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    description: 'In place of eval: the share of the rows that is held out of training and evaluated on. The
                      seed chooses them.'
                    minimum: 0
                    maximum: 1
                  columns:
                    properties:
                      text:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The column that holds plain text.
                      prompt:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The column that holds the prompt.
                      completion:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The column that holds the answer to the prompt.
                      messages:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The column that holds a conversation.
                      chosen:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The column that holds the better answer of a pair.
                      rejected:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The column that holds the worse answer of a pair.
                      label:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The column that says whether the answer is good (kto), or holds the class, classes or
                          number to predict.
                    type: object
                    description: The files' own names for columns, where they differ from the usual ones.
                  encoding:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The encoding of the text files, by Python''s name for it, such as cp1250. Default: detected
                      for each file.'
                  shuffle:
                    default: true
                    description: Shuffle the rows for each epoch. false keeps the order of the file.
                    type: boolean
                type: object
                description: 'The data. Required, except for method: script. Relative paths start at the storage volume, or
                  at the job file''s folder in a local run.'
              training:
                properties:
                  batchSize:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: 'Rows in one optimizer step, over all ranks; for grpo, prompts. No remedy changes it, and
                      it need not divide by the ranks. Default: 8 for each rank of the first attempt.'
                  microBatchSize:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: 'The most rows in one slice, which is a micro-batch of a step. Default: no limit but tokenBudget.'
                  tokenBudget:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: 'The most tokens in one slice, padding included. A longer row runs alone. Default: as many
                      as fit in memory, which `tuneguard plan` shows.'
                  maxLength:
                    maximum: 100000000
                    minimum: 2
                    type: integer
                    description: 'The most tokens in one row; for grpo, in a prompt with its answer. Default: 2048, for grpo
                      with args.max_completion_length on top, or the model''s context if that is shorter.'
                  epochs:
                    default: 1
                    description: Passes over the data.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  maxSteps:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: Train for this many steps, in place of epochs.
                  learningRate:
                    exclusiveMinimum: true
                    type: number
                    description: 'The peak learning rate. Default: that of the method''s config, such as 2e-5 for sft and
                      1e-6 for dpo.'
                    minimum: 0
                  saveSteps:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: 'Save a checkpoint every so many steps. Default: by the clock, at least every 10 minutes.'
                  keepCheckpoints:
                    default: 2
                    description: How many checkpoints to keep.
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                  keepBest:
                    type: boolean
                    description: Export the step with the lowest evaluation loss (for grpo, the highest reward), or the best
                      args.metric_for_best_model, in place of the last.
                  patience:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: Stop early, after this many evaluations in a row that are no better than the best one.
                  args:
                    default: {}
                    description: Any other option of the method's TRL or transformers config. Those that Tuneguard owns are
                      refused.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      per_device_train_batch_size:
                        type: integer
                        description: 'Refused: use training.batchSize and training.microBatchSize.'
                      per_device_eval_batch_size:
                        type: integer
                        description: 'Refused: use training.batchSize and training.microBatchSize.'
                      gradient_accumulation_steps:
                        type: integer
                        description: 'Refused: use training.batchSize and training.microBatchSize.'
                      auto_find_batch_size:
                        type: boolean
                        description: 'Refused: it would change which rows a step trains on.'
                      packing:
                        type: boolean
                        description: 'Refused: it would change which rows a step trains on.'
                      eval_packing:
                        type: boolean
                        description: 'Refused: it would change which rows a step trains on.'
                      dataloader_drop_last:
                        type: boolean
                        description: 'Refused: it would change which rows a step trains on.'
                      ignore_data_skip:
                        type: boolean
                        description: 'Refused: it would change which rows a step trains on.'
                      train_sampling_strategy:
                        type: string
                        description: 'Refused: it would change which rows a step trains on.'
                      shuffle_dataset:
                        type: boolean
                        description: 'Refused: use dataset.shuffle.'
                      dataset_text_field:
                        type: string
                        description: 'Refused: use dataset.columns.'
                      max_length:
                        type: integer
                        description: 'Refused: use training.maxLength.'
                      num_train_epochs:
                        type: number
                        description: 'Refused: use training.epochs.'
                      max_steps:
                        type: integer
                        description: 'Refused: use training.maxSteps.'
                      learning_rate:
                        type: number
                        description: 'Refused: use training.learningRate.'
                      bf16:
                        type: boolean
                        description: 'Refused: use model.dtype.'
                      fp16:
                        type: boolean
                        description: 'Refused: use model.dtype.'
                      bf16_full_eval:
                        type: boolean
                        description: 'Refused: use model.dtype.'
                      fp16_full_eval:
                        type: boolean
                        description: 'Refused: use model.dtype.'
                      trust_remote_code:
                        type: boolean
                        description: 'Refused: use model.trustRemoteCode.'
                      model_init_kwargs:
                        type: object
                        description: 'Refused: use spec.model.'
                        x-kubernetes-preserve-unknown-fields: true
                      save_strategy:
                        type: string
                        description: 'Refused: use training.saveSteps and training.keepCheckpoints.'
                      save_steps:
                        type: number
                        description: 'Refused: use training.saveSteps and training.keepCheckpoints.'
                      save_total_limit:
                        type: integer
                        description: 'Refused: use training.saveSteps and training.keepCheckpoints.'
                      save_only_model:
                        type: boolean
                        description: 'Refused: use training.saveSteps and training.keepCheckpoints.'
                      save_on_each_node:
                        type: boolean
                        description: 'Refused: use training.saveSteps and training.keepCheckpoints.'
                      enable_jit_checkpoint:
                        type: boolean
                        description: 'Refused: use training.saveSteps and training.keepCheckpoints.'
                      fsdp:
                        type: boolean
                        description: 'Refused: use spec.distributed.'
                      fsdp_config:
                        type: object
                        description: 'Refused: use spec.distributed.'
                        x-kubernetes-preserve-unknown-fields: true
                      deepspeed:
                        type: object
                        description: 'Refused: use spec.distributed.'
                        x-kubernetes-preserve-unknown-fields: true
                      parallelism_config:
                        type: object
                        description: 'Refused: use spec.distributed.'
                        x-kubernetes-preserve-unknown-fields: true
                      accelerator_config:
                        type: object
                        description: 'Refused: use spec.distributed.'
                        x-kubernetes-preserve-unknown-fields: true
                      output_dir:
                        type: string
                        description: 'Refused: Tuneguard sets it.'
                      resume_from_checkpoint:
                        type: string
                        description: 'Refused: Tuneguard sets it.'
                      use_cpu:
                        type: boolean
                        description: 'Refused: Tuneguard sets it.'
                      dataset_kwargs:
                        type: object
                        description: 'Refused: Tuneguard sets it.'
                        x-kubernetes-preserve-unknown-fields: true
                      truncation_mode:
                        type: string
                        description: 'Refused: Tuneguard sets it.'
                      average_tokens_across_devices:
                        type: boolean
                        description: 'Refused: Tuneguard sets it.'
                      logging_nan_inf_filter:
                        type: boolean
                        description: 'Refused: Tuneguard sets it.'
                      chat_template_path:
                        type: string
                        description: 'Refused: use model.chatTemplate.'
                      load_best_model_at_end:
                        type: boolean
                        description: 'Refused: use training.keepBest.'
                      sync_ref_model:
                        type: boolean
                        description: 'Refused: it needs a second copy of the model.'
                      precompute_ref_log_probs:
                        type: boolean
                        description: 'Refused: Tuneguard sets it.'
                      precompute_ref_batch_size:
                        type: integer
                        description: 'Refused: Tuneguard sets it.'
                      predict_with_generate:
                        type: boolean
                        description: 'Refused: Tuneguard does not support it.'
                      push_to_hub:
                        type: boolean
                        description: 'Refused: use export.push.'
                      beta:
                        type: number
                        description: 'For dpo, kto and grpo: how close the model stays to its reference.'
                      optim:
                        type: string
                        description: The optimizer, by its name in transformers.
                type: object
                default: {}
                description: Steps, lengths and the optimizer.
              distributed:
                properties:
                  strategy:
                    default: ddp
                    description: 'How ranks share the work: ddp copies the model, fsdp (FSDP2) and deepspeed (ZeRO) shard
                      it.'
                    enum:
                    - ddp
                    - fsdp
                    - deepspeed
                    type: string
                  nodes:
                    default: 1
                    description: The number of pods.
                    maximum: 1024
                    minimum: 1
                    type: integer
                  processesPerNode:
                    maximum: 128
                    minimum: 1
                    type: integer
                    description: 'Ranks in each pod. Default: the pod''s nvidia.com/gpu limit, or 1.'
                  sharding:
                    enum:
                    - full
                    - hybrid
                    type: string
                    description: 'For fsdp: full shards over all ranks; hybrid shards within a node and copies across nodes.
                      Default: full.'
                  zeroStage:
                    enum:
                    - 2
                    - 3
                    type: integer
                    description: 'For deepspeed: 2 shards gradients and optimizer state, 3 the weights too. Default: 3.'
                  config:
                    type: object
                    description: 'For deepspeed: settings laid over the generated DeepSpeed config.'
                    x-kubernetes-preserve-unknown-fields: true
                  offload:
                    type: boolean
                    description: 'For fsdp and deepspeed: keep the optimizer''s state in host memory from the start, and sharded
                      weights too. Without it, the remedy offload does so once the GPU has run out.'
                type: object
                default: {}
                description: How many ranks train, and how they share the model. After an edit, the job saves its last step
                  and goes on.
              resources:
                properties:
                  limits:
                    default: {}
                    description: The most that each pod's trainer may use, such as memory and nvidia.com/gpu.
                    maxProperties: 32
                    type: object
                    additionalProperties:
                      maxLength: 32
                      minimum: 0
                      pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|[MGTP]|[KMGTP]i)?$
                      x-kubernetes-int-or-string: true
                  requests:
                    default: {}
                    description: 'What is set aside for each pod''s trainer. Default: the limits.'
                    maxProperties: 32
                    type: object
                    additionalProperties:
                      maxLength: 32
                      minimum: 0
                      pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|[MGTP]|[KMGTP]i)?$
                      x-kubernetes-int-or-string: true
                type: object
                default: {}
                description: The resources of each pod's trainer.
              resourceClaims:
                default: []
                description: Claims for Dynamic Resource Allocation, as in a pod. The trainer gets all of them, and must find
                  a GPU.
                items:
                  properties:
                    name:
                      description: The claim's name within the pod.
                      maxLength: 253
                      pattern: ^[a-z0-9][-.a-z0-9]*$
                      type: string
                    resourceClaimName:
                      maxLength: 253
                      pattern: ^[a-z0-9][-.a-z0-9]*$
                      type: string
                      description: An existing ResourceClaim.
                    resourceClaimTemplateName:
                      maxLength: 253
                      pattern: ^[a-z0-9][-.a-z0-9]*$
                      type: string
                      description: A ResourceClaimTemplate, from which each pod gets a claim of its own.
                  required:
                  - name
                  type: object
                maxItems: 32
                type: array
              deviceMemoryLimit:
                maxLength: 32
                minimum: 0
                pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|[MGTP]|[KMGTP]i)?$
                x-kubernetes-int-or-string: true
                description: 'A cap on each rank''s allocator: a fraction of the GPU, or on a CPU this much above the loaded
                  model.'
              storage:
                properties:
                  claimName:
                    maxLength: 253
                    pattern: ^[a-z0-9][-.a-z0-9]*$
                    type: string
                    description: 'An existing PersistentVolumeClaim. Default: a new one, JOB-storage, that outlives the job.'
                  size:
                    default: 50Gi
                    description: The size of the new claim.
                    maxLength: 32
                    minimum: 0
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|[MGTP]|[KMGTP]i)?$
                    x-kubernetes-int-or-string: true
                  storageClassName:
                    maxLength: 253
                    type: string
                    description: 'The storage class of the new claim. Default: the cluster''s.'
                  accessModes:
                    items:
                      enum:
                      - ReadWriteOnce
                      - ReadWriteOncePod
                      - ReadWriteMany
                      type: string
                    maxItems: 3
                    type: array
                    description: 'The access modes of the new claim. Default: ReadWriteMany for several nodes, else ReadWriteOnce.'
                  outputPath:
                    maxLength: 255
                    pattern: ^[-\w][-.\w]*(/[-\w][-.\w]*)*$
                    type: string
                    description: 'The output folder, within the volume. Default: the job''s name.'
                  adopt:
                    type: boolean
                    description: Go on from the checkpoints that another job has left in the output folder, if its model,
                      data and settings are the same. Without it, such a folder is refused.
                type: object
                default: {}
                description: The volume for checkpoints, logs and the exported model.
              startOver:
                maximum: 9007199254740992
                minimum: 0
                type: integer
                description: Raise this number to train from step 0 in the same output folder. That deletes the checkpoints,
                  the model and the logs that a job of this name left there under a lower number. Any other field can change
                  in the same edit.
              export:
                properties:
                  merge:
                    default: false
                    description: Merge the adapter into the base model, in model/. The adapter itself is then in adapter/.
                      Needs lora.
                    type: boolean
                  push:
                    maxLength: 1024
                    pattern: ^[a-z][a-z0-9+]*://.+$
                    type: string
                    description: Upload model/ to the Hub, as hf://ORG/NAME (private if new), or to an fsspec URL such as
                      s3://BUCKET/PATH.
                  dropCheckpoints:
                    type: boolean
                    description: Delete the checkpoints once the model is exported. The job can then no longer be extended
                      or export again.
                  secretName:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A Secret whose keys become variables of the trainer, such as HF_TOKEN or AWS_ACCESS_KEY_ID.
                type: object
                default: {}
                description: What is done with the trained model, besides saving it in the output folder.
              recovery:
                properties:
                  remedies:
                    default:
                    - expandableSegments
                    - reduceBatch
                    - activationCheckpointing
                    - shard
                    - tileLayers
                    - offloadActivations
                    - offload
                    - raiseMemory
                    - truncate
                    - bf16
                    description: The remedies that are allowed. truncate and bf16 change the result, and reduceBatch may change
                      a script's.
                    items:
                      enum:
                      - expandableSegments
                      - reduceBatch
                      - activationCheckpointing
                      - shard
                      - tileLayers
                      - offloadActivations
                      - offload
                      - raiseMemory
                      - truncate
                      - bf16
                      type: string
                    maxItems: 16
                    type: array
                  minLength:
                    maximum: 100000000
                    minimum: 2
                    type: integer
                    description: 'truncate never cuts rows shorter than this. Default: a quarter of maxLength.'
                  maxMemory:
                    maxLength: 32
                    minimum: 0
                    pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|[MGTP]|[KMGTP]i)?$
                    x-kubernetes-int-or-string: true
                    description: 'raiseMemory may raise the memory limit up to this. Default: memory is never raised.'
                  maxAttempts:
                    default: 5
                    description: The job fails after this many failures in a row that apply no new remedy.
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                  rehearse:
                    default: true
                    description: Try the training and evaluation slices that need the most memory before the first step and
                      after each remedy.
                    type: boolean
                  hangSeconds:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: 'The shortest silence that counts as a hang. A job with slow steps gets longer by itself.
                      Default: 60, or 600 for a script.'
                  serviceWaitSeconds:
                    maximum: 1000000000
                    minimum: 0
                    type: integer
                    description: 'How long the job waits for the Hub, an object store or a registry that is unavailable. Default:
                      3600.'
                type: object
                default: {}
                description: What Tuneguard may do when an attempt fails.
              image:
                maxLength: 1024
                minLength: 1
                type: string
                description: 'The trainer image. Default: the one that the chart names.'
              imagePullSecrets:
                default: []
                description: Secrets for pulling the images, as in a pod.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              env:
                default: []
                description: Environment variables of the trainer, as in a container.
                items:
                  properties:
                    name:
                      description: The name of the variable, which cannot hold `=`.
                      maxLength: 1024
                      minLength: 1
                      pattern: ^[^=\x00]*$
                      type: string
                    value:
                      type: string
                      description: Its value.
                      pattern: ^[^\x00]*$
                    valueFrom:
                      type: object
                      description: 'Where its value comes from, as in a container: a Secret, for example.'
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                type: array
              volumes:
                default: []
                description: More volumes, as in a pod.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              volumeMounts:
                default: []
                description: Where the trainer mounts those volumes, as in a container.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              nodeSelector:
                default: {}
                description: Labels that a node must have, as in a pod.
                type: object
                additionalProperties:
                  type: string
              tolerations:
                default: []
                description: Taints that the pods tolerate, as in a pod.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              terminationGracePeriodSeconds:
                default: 120
                description: How long a trainer that is told to stop has to save its last step, as in a pod.
                maximum: 86400
                minimum: 0
                type: integer
              suspend:
                default: false
                description: Save the last step, remove the pods, and wait. Set it to false again to resume.
                type: boolean
              retry:
                maximum: 9007199254740992
                minimum: 0
                type: integer
                description: Raise this number to make a failed job go on from its last checkpoint.
              activeDeadlineSeconds:
                maximum: 1000000000
                minimum: 1
                type: integer
                description: The job saves its last step and fails this long after status.startTime, as a batch Job does.
              ttlSecondsAfterFinished:
                maximum: 1000000000
                minimum: 0
                type: integer
                description: The job and its pods are deleted this long after it has succeeded or failed. Its output stays.
              scheduleTimeoutSeconds:
                default: 600
                description: How long some of the pods may hold their nodes while others have none. Then all are removed,
                  and tried again.
                maximum: 1000000000
                minimum: 1
                type: integer
              modelCache:
                properties:
                  claimName:
                    description: An existing PersistentVolumeClaim. Jobs on several nodes need it ReadWriteMany, or ReadOnlyMany.
                    maxLength: 253
                    pattern: ^[a-z0-9][-.a-z0-9]*$
                    type: string
                  readOnly:
                    default: false
                    description: Mount it read-only, for a cache that is filled by other means.
                    type: boolean
                required:
                - claimName
                type: object
                description: 'A volume for downloads from the Hub, which jobs can share. Default: they go to the job''s own
                  volume.'
              envFrom:
                default: []
                description: Secrets and ConfigMaps whose keys become variables of the trainer, as in a container.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              serviceAccountName:
                maxLength: 253
                pattern: ^[a-z0-9][-.a-z0-9]*$
                type: string
                description: The pods' service account.
              automountServiceAccountToken:
                default: false
                description: Give the trainer a token for the API server.
                type: boolean
              affinity:
                type: object
                description: Which nodes and pods these pods seek or avoid, as in a pod.
                x-kubernetes-preserve-unknown-fields: true
              topologySpreadConstraints:
                default: []
                description: How the pods are spread over zones or nodes, as in a pod.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              schedulerName:
                maxLength: 253
                pattern: ^[a-z0-9][-.a-z0-9]*$
                type: string
                description: The scheduler of the pods. A job on several nodes then gets a PodGroup, so that they start together.
              priorityClassName:
                maxLength: 253
                pattern: ^[a-z0-9][-.a-z0-9]*$
                type: string
                description: The pods' PriorityClass.
              runtimeClassName:
                maxLength: 253
                pattern: ^[a-z0-9][-.a-z0-9]*$
                type: string
                description: The pods' RuntimeClass.
              securityContext:
                type: object
                description: Laid over the pods' security context. A container's own fields, such as capabilities, go to the
                  trainer and the guard.
                x-kubernetes-preserve-unknown-fields: true
              labels:
                default: {}
                description: More labels for the pods.
                type: object
                additionalProperties:
                  type: string
              annotations:
                default: {}
                description: More annotations for the pods.
                type: object
                additionalProperties:
                  type: string
            type: object
            description: What to train, on what, and where.
          status:
            properties:
              phase:
                enum:
                - Pending
                - Running
                - Recovering
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: Where the job stands.
              message:
                description: Where the job stands, in a sentence.
                type: string
              observedGeneration:
                type: integer
                description: The metadata.generation that this status answers.
              summary:
                type: string
                description: 'What the job trains: the method, LoRA or all weights, the trainable parameters, steps and learning
                  rate.'
              warnings:
                description: What the trainer found odd in the data, the settings or the checkpoints, though it could go on.
                items:
                  type: string
                type: array
              inexactBecause:
                type: string
                description: 'For a script whose micro-batches were cut into slices: why those may not add up to the same
                  gradient.'
              reason:
                type: string
                description: DeadlineExceeded, for a job that has failed for its age and not for a cause.
              startTime:
                format: date-time
                type: string
                description: When the job was started, or last resumed.
              completionTime:
                format: date-time
                type: string
                description: When it succeeded or failed.
              allowance:
                properties:
                  limits:
                    description: The deadline and the recovery limits that it failed under. An edit that raises one of these
                      numbers resumes the job. minLength is stored as a negative number, since it is a lower minLength that
                      leaves more room.
                    type: object
                    additionalProperties:
                      type: integer
                  resources:
                    description: Its pods' resources, with CPUs in thousandths.
                    type: object
                    additionalProperties:
                      type: integer
                  surroundings:
                    description: A digest of its pods' image, environment, volumes and placement.
                    type: string
                type: object
                description: What the last attempt was given. A failed job goes on once its spec gives more.
              edition:
                properties:
                  locked:
                    description: Whether the job has a checkpoint, so that the fields which that depends on can no longer
                      change.
                    type: boolean
                  startOver:
                    description: The highest spec.startOver so far. Only a higher one starts the job over.
                    type: integer
                  fixed:
                    type: string
                    description: A digest of the fields that a checkpoint depends on.
                  length:
                    description: A digest of epochs, maxSteps and patience.
                    type: string
                  slices:
                    description: A digest of microBatchSize and tokenBudget.
                    type: string
                  slicesSince:
                    description: The first attempt that ran with those.
                    type: integer
                  routine:
                    description: A digest of the other fields whose edit relaunches the job.
                    type: string
                type: object
                description: The settings that the last attempt was launched with.
              extension:
                properties:
                  attempt:
                    description: The first attempt after the job had succeeded.
                    type: integer
                  step:
                    description: The step at which it had ended.
                    type: integer
                required:
                - attempt
                - step
                type: object
                description: Set once a job that had succeeded was made longer.
              tenure:
                properties:
                  holder:
                    description: 'The name under which the job holds its output folder: its uid, and the attempt since which
                      it does.'
                    type: string
                  beganAt:
                    format: date-time
                    type: string
                    description: When an edit before the first checkpoint made it start again.
                  unlockedSince:
                    description: The attempt since which it has had no checkpoint. Such an edit deletes nothing from before
                      that.
                    type: integer
                  run:
                    type: string
                    description: The id in the checkpoints that it has adopted.
                  follows:
                    type: string
                    description: The holder from which it has adopted them.
                required:
                - holder
                type: object
                description: Set once the job has started over, or has adopted checkpoints.
              conditions:
                description: Conditions for `kubectl wait`.
                items:
                  properties:
                    type:
                      description: 'Blocked: the pods cannot start, or the job waits for a service. ResultChanged: a remedy
                        changed what the model learns. LossAtZero: the loss has stayed at 0, or no reward has favoured an
                        answer, so the model learns nothing. MemoryDrift: memory is leaking. EditPending: an edit of the spec
                        waits for the next pods.'
                      enum:
                      - Running
                      - Blocked
                      - Suspended
                      - Succeeded
                      - Failed
                      - ResultChanged
                      - LossAtZero
                      - MemoryDrift
                      - EditPending
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    lastTransitionTime:
                      description: When the condition last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              batchSize:
                type: integer
                description: Rows in one step, as at the first launch. Absent for a script.
              step:
                description: The last finished step.
                type: integer
              totalSteps:
                type: integer
                description: The number of steps in the job.
              loss:
                type: number
                description: The loss of the last finished step.
              evalLoss:
                type: number
                description: The loss for each trained token in the last evaluation.
              reward:
                type: number
                description: 'For grpo: the mean reward in the last finished step.'
              evalReward:
                type: number
                description: 'For grpo: the mean reward in the last evaluation.'
              exportedStep:
                type: integer
                description: 'The step whose weights are in model/: the best one with training.keepBest, else the last.'
              tokens:
                description: The tokens trained on so far, over all ranks and without padding.
                type: integer
              paddedTokens:
                description: The same, with the padding that ran beside them.
                type: integer
              stepsLost:
                description: Finished steps that had to be run again.
                type: integer
              goodput:
                properties:
                  stepSeconds:
                    description: The time that the steps which were kept have taken.
                    type: number
                  wallSeconds:
                    description: The time since the job's start, less any for which it was suspended or had ended.
                    type: number
                  asOf:
                    format: date-time
                    type: string
                    description: Up to when that is counted.
                type: object
                description: Goodput is stepSeconds divided by wallSeconds.
              truncatedTokens:
                description: Tokens that the current maxLength cuts from one pass over the training data.
                type: integer
              attempt:
                description: The number of the current attempt.
                type: integer
              lastCause:
                description: The cause of the last failure.
                enum:
                - user_error
                - disk_full
                - hardware
                - node_failure
                - gpu_oom_foreign
                - memory_leak
                - gpu_oom_fragmentation
                - gpu_oom_capacity
                - gpu_oom_eval
                - gpu_oom_load
                - gpu_oom_optimizer
                - gpu_oom_save
                - host_oom
                - shm_exhausted
                - diverged
                - service_unavailable
                - preempted
                - unknown
                - collective_timeout
                type: string
              retries:
                description: Failures in a row that applied no new remedy.
                type: integer
              attempts:
                description: The first attempt, the last ten, and before those up to twenty that led to a remedy.
                items:
                  properties:
                    number:
                      description: Attempts count from 1.
                      type: integer
                    settings:
                      properties:
                        microBatchSize:
                          description: The most rows in one slice. A script has none until reduceBatch sets one.
                          type: integer
                        evalMicroBatchSize:
                          type: integer
                          description: 'For a script: the most rows in one slice of an evaluation, once that has run out of
                            memory.'
                        tokenBudget:
                          description: The most tokens in one slice, with any padding. A longer row runs alone. It follows
                            the memory that the trainer finds, unless the spec sets it.
                          type: integer
                        evalTokenBudget:
                          type: integer
                          description: A lower budget for evaluation, once that has run out of memory.
                        generationBudget:
                          type: integer
                          description: 'For grpo: the most tokens that are generated on at once, prompts included, once that
                            has run out of memory.'
                        scoringBudget:
                          type: integer
                          description: 'For grpo: the most tokens that are scored at once, once that has run out of memory.'
                        maxLength:
                          description: The most tokens in one row.
                          type: integer
                        expandableSegments:
                          description: Whether the CUDA allocator uses expandable segments.
                          type: boolean
                        activationCheckpointing:
                          type: boolean
                          description: 'Whether activations may be recomputed in the backward pass. Absent: as the script
                            has it.'
                        recomputeAbove:
                          type: integer
                          description: 'Only a slice of more tokens than this recomputes its activations. Absent: all slices
                            do, or none.'
                        memoryLimit:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|[MGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                          description: The trainer's memory limit, once raiseMemory has raised it.
                        shard:
                          type: boolean
                          description: 'Set by shard: the ranks share more of the model than the spec asks. False once it
                            was taken back.'
                        shardedFrom:
                          type: string
                          description: The strategy that shard was applied to. It does not apply to another that the spec
                            asks for later.
                        tileLayers:
                          type: boolean
                          description: 'Set by tileLayers: the MLPs and the loss run over pieces of a slice. False once it
                            was taken back.'
                        offloadActivations:
                          type: boolean
                          description: 'Set by offloadActivations: each layer''s input waits in host memory, or on a CPU in
                            a temporary file. False once it was taken back.'
                        offload:
                          type: boolean
                          description: 'Set by offload: the optimizer''s state, and sharded weights, are kept in host memory.'
                        bf16:
                          type: boolean
                          description: 'Set by bf16: the job computes in bfloat16 in place of float16.'
                        gatherOnCpu:
                          type: boolean
                          description: 'Set by gatherOnCpu: the GPU''s cache is freed before a save, and shards are joined
                            in host memory.'
                        loaderWorkers:
                          type: integer
                          description: A script's loader workers for each rank, once fewerLoaderWorkers has cut them.
                        shmSize:
                          maxLength: 32
                          minimum: 0
                          pattern: ^([0-9]+(?:\.[0-9]+)?)(m|k|[MGTP]|[KMGTP]i)?$
                          x-kubernetes-int-or-string: true
                          description: The size of /dev/shm, once largerShm has raised it.
                        snapshots:
                          type: boolean
                          description: False once they were given up, because the trainer was killed at its memory limit while
                            they took a part.
                        avoidNodes:
                          items:
                            type: string
                          type: array
                          description: Nodes that failed, or whose GPU failed or was held by others. The pods prefer any other.
                      type: object
                      description: What the attempt runs with. They follow its recoveries, and the size that it gives its
                        slices.
                    topology:
                      properties:
                        nodes:
                          description: The number of pods.
                          type: integer
                        processesPerNode:
                          description: Ranks in each pod.
                          type: integer
                        strategy:
                          description: The spec's, or the one that the remedy shard has chosen.
                          enum:
                          - ddp
                          - fsdp
                          - deepspeed
                          type: string
                        sharding:
                          type: string
                          description: Absent for full sharding.
                          enum:
                          - hybrid
                        zeroStage:
                          enum:
                          - 2
                          - 3
                          type: integer
                          description: For deepspeed.
                        offload:
                          type: boolean
                          description: Whether the spec asked for it.
                      required:
                      - nodes
                      - processesPerNode
                      - strategy
                      type: object
                      description: The ranks that it was launched with. Absent until then, and for a script.
                    recoveries:
                      description: The times that it ran out of memory and went on, with no relaunch and no step lost.
                      items:
                        properties:
                          number:
                            description: They count from 1 in each attempt.
                            maximum: 1000000
                            minimum: 0
                            type: integer
                          failedAtStep:
                            maximum: 4611686018427387904
                            minimum: 0
                            type: integer
                            description: The step that was run again. Absent for a rehearsal and for the reference pass.
                          cause:
                            description: Why the slice failed.
                            enum:
                            - user_error
                            - disk_full
                            - hardware
                            - node_failure
                            - gpu_oom_foreign
                            - memory_leak
                            - gpu_oom_fragmentation
                            - gpu_oom_capacity
                            - gpu_oom_eval
                            - gpu_oom_load
                            - gpu_oom_optimizer
                            - gpu_oom_save
                            - host_oom
                            - shm_exhausted
                            - diverged
                            - service_unavailable
                            - preempted
                            - unknown
                            - collective_timeout
                            type: string
                          remedy:
                            enum:
                            - expandableSegments
                            - reduceBatch
                            - activationCheckpointing
                            - shard
                            - tileLayers
                            - offloadActivations
                            - offload
                            - raiseMemory
                            - truncate
                            - bf16
                            - gatherOnCpu
                            - fewerLoaderWorkers
                            - largerShm
                            type: string
                            description: What was changed.
                          message:
                            description: What happened, and what was done about it.
                            maxLength: 512
                            type: string
                        required:
                        - number
                        - cause
                        - remedy
                        - message
                        type: object
                      type: array
                    inPodsOf:
                      type: integer
                      description: The earlier attempt in whose pods it restarted the ranks. Absent if it got new pods.
                    notBefore:
                      format: date-time
                      type: string
                      description: After a failure with no remedy, the attempt waits until this time.
                    startedAt:
                      format: date-time
                      type: string
                      description: When all of its pods existed.
                    pods:
                      type: string
                      description: A digest of their uids. No other pod is let through to the scheduler.
                    endedAt:
                      format: date-time
                      type: string
                      description: When it succeeded or failed.
                    resumedFromStep:
                      type: integer
                      description: The step of the checkpoint that it started from, or 0.
                    reachedStep:
                      type: integer
                      description: The last step that it finished.
                    committedStep:
                      type: integer
                      description: The step of the newest complete checkpoint.
                    snapshotEverySteps:
                      type: integer
                      description: How often its ranks copy their state to memory. A kill loses at most so many steps.
                    noSnapshotsBecause:
                      type: string
                      description: Why they do not. A kill then loses the steps since the last checkpoint.
                    parameterShare:
                      type: number
                      description: 'The share of the model''s parameters that one rank holds: 1 unless they are sharded.'
                    failedAtStep:
                      type: integer
                      description: The step in which it failed.
                    cause:
                      description: Why it failed.
                      enum:
                      - user_error
                      - disk_full
                      - hardware
                      - node_failure
                      - gpu_oom_foreign
                      - memory_leak
                      - gpu_oom_fragmentation
                      - gpu_oom_capacity
                      - gpu_oom_eval
                      - gpu_oom_load
                      - gpu_oom_optimizer
                      - gpu_oom_save
                      - host_oom
                      - shm_exhausted
                      - diverged
                      - service_unavailable
                      - preempted
                      - unknown
                      - collective_timeout
                      type: string
                    remedy:
                      enum:
                      - expandableSegments
                      - reduceBatch
                      - activationCheckpointing
                      - shard
                      - tileLayers
                      - offloadActivations
                      - offload
                      - raiseMemory
                      - truncate
                      - bf16
                      - gatherOnCpu
                      - fewerLoaderWorkers
                      - largerShm
                      type: string
                      description: What was changed for the next attempt.
                    moves:
                      type: integer
                      description: How many faults of a node have come in a row with no new step, up to this attempt.
                    waitedSeconds:
                      type: integer
                      description: How long the job has waited for a service with no new step, with the pause after this attempt.
                    message:
                      type: string
                      description: What happened, and what was done about it.
                  required:
                  - number
                  - settings
                  type: object
                type: array
              claimName:
                type: string
                description: The claim that holds the output.
              outputPath:
                type: string
                description: 'The output folder: within the claim, or on the machine of a local run.'
              defaultQueue:
                type: string
                description: The queue that Kueue gives the pods of a job on several nodes that names none.
              helper:
                properties:
                  image:
                    description: The operator's image.
                    type: string
                  imagePullPolicy:
                    description: As in a container.
                    type: string
                  imagePullSecrets:
                    description: As in a pod.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  securityContext:
                    description: That of the job's own pods, so that files get the same owner.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - image
                - imagePullPolicy
                type: object
                description: What `tuneguard submit` and `tuneguard fetch` need for a pod that reaches the claim.
            type: object
            description: What has become of the job.
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 50
          fieldPath: .metadata.name
          reason: FieldValueForbidden
          message: the name must be at most 50 characters, to leave room in the names of its pods
        - rule: self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          fieldPath: .metadata.name
          reason: FieldValueForbidden
          message: 'the name must be a host name: a lower-case letter, then lower-case letters, digits and hyphens'
        - rule: '(''nvidia.com/gpu'' in self.spec.resources.limits ? int(self.spec.resources.limits[''nvidia.com/gpu'']) :
            0) == 0 || (has(self.spec.distributed.processesPerNode) ? self.spec.distributed.processesPerNode : ((''nvidia.com/gpu''
            in self.spec.resources.limits ? int(self.spec.resources.limits[''nvidia.com/gpu'']) : 0) > 1 ? (''nvidia.com/gpu''
            in self.spec.resources.limits ? int(self.spec.resources.limits[''nvidia.com/gpu'']) : 0) : 1)) <= (''nvidia.com/gpu''
            in self.spec.resources.limits ? int(self.spec.resources.limits[''nvidia.com/gpu'']) : 0)'
          fieldPath: .spec.distributed.processesPerNode
          reason: FieldValueForbidden
          message: 'each process needs a GPU of its own: processesPerNode is above the nvidia.com/gpu limit'
        - rule: '!has(self.spec.distributed.sharding) || self.spec.distributed.strategy == ''fsdp'''
          fieldPath: .spec.distributed.sharding
          reason: FieldValueForbidden
          message: 'sharding needs strategy: fsdp'
        - rule: '!has(self.spec.distributed.zeroStage) || self.spec.distributed.strategy == ''deepspeed'''
          fieldPath: .spec.distributed.zeroStage
          reason: FieldValueForbidden
          message: 'zeroStage needs strategy: deepspeed'
        - rule: '!has(self.spec.distributed.config) || self.spec.distributed.strategy == ''deepspeed'''
          fieldPath: .spec.distributed.config
          reason: FieldValueForbidden
          message: 'config needs strategy: deepspeed'
        - rule: '!has(self.spec.distributed.offload) || !self.spec.distributed.offload || self.spec.distributed.strategy !=
            ''ddp'''
          fieldPath: .spec.distributed.offload
          reason: FieldValueForbidden
          message: 'offload needs strategy: fsdp or deepspeed, which one GPU can run too'
        - rule: '!has(self.spec.distributed.sharding) || self.spec.distributed.sharding != ''hybrid'' || (has(self.spec.distributed.processesPerNode)
            ? self.spec.distributed.processesPerNode : ((''nvidia.com/gpu'' in self.spec.resources.limits ? int(self.spec.resources.limits[''nvidia.com/gpu''])
            : 0) > 1 ? (''nvidia.com/gpu'' in self.spec.resources.limits ? int(self.spec.resources.limits[''nvidia.com/gpu''])
            : 0) : 1)) > 1'
          fieldPath: .spec.distributed.sharding
          reason: FieldValueForbidden
          message: hybrid shards within a node, so it needs at least 2 processes per node
        - rule: '!has(self.spec.model) || self.spec.model.masterWeights || (self.spec.model.dtype != ''float16'' && self.spec.distributed.strategy
            != ''deepspeed'')'
          fieldPath: .spec.model.masterWeights
          reason: FieldValueForbidden
          message: float16 and deepspeed always keep float32 master weights
        - rule: '!has(self.spec.recovery.minLength) || !has(self.spec.training.maxLength) || self.spec.recovery.minLength
            <= self.spec.training.maxLength'
          fieldPath: .spec.recovery.minLength
          reason: FieldValueForbidden
          message: minLength cannot be above training.maxLength
        - rule: self.spec.distributed.nodes == 1 || !has(self.spec.storage.accessModes) || 'ReadWriteMany' in self.spec.storage.accessModes
          fieldPath: .spec.storage.accessModes
          reason: FieldValueForbidden
          message: several nodes share one volume, so it must be ReadWriteMany
        - rule: '!has(self.spec.model) || !has(self.spec.model.quantization) || has(self.spec.lora)'
          fieldPath: .spec.model.quantization
          reason: FieldValueForbidden
          message: quantized weights cannot be trained, so quantization needs lora
        - rule: '!has(self.spec.model) || !has(self.spec.model.quantization) || self.spec.distributed.strategy == ''ddp''
            || (self.spec.distributed.strategy == ''fsdp'' && self.spec.model.quantization == ''4bit'')'
          fieldPath: .spec.model.quantization
          reason: FieldValueForbidden
          message: 'quantization needs strategy: ddp, or fsdp for 4bit'
        - rule: '!self.spec.export.merge || has(self.spec.lora)'
          fieldPath: .spec.export.merge
          reason: FieldValueForbidden
          message: there is no adapter to merge without lora
        - rule: self.spec.method != 'kto' || !has(self.spec.training.batchSize) || self.spec.training.batchSize > 1
          fieldPath: .spec.training.batchSize
          reason: FieldValueForbidden
          message: kto needs at least 2 rows in a step, because its KL term pairs them
        - rule: self.spec.method == 'grpo' || !has(self.spec.training.args.beta) || double(self.spec.training.args.beta) >
            0.0
          fieldPath: .spec.training.args.beta
          reason: FieldValueForbidden
          message: 'beta must be above 0: at 0 the loss has no gradient, and nothing is learned'
        - rule: '!(self.spec.method == ''grpo'') || !has(self.spec.training.args.beta) || double(self.spec.training.args.beta)
            >= 0.0'
          fieldPath: .spec.training.args.beta
          reason: FieldValueForbidden
          message: beta must be 0 or more
        - rule: (self.spec.method == 'grpo') == has(self.spec.rewards)
          fieldPath: .spec.rewards
          reason: FieldValueForbidden
          message: 'method: grpo needs rewards, and no other method takes them'
        - rule: '!has(self.spec.dataset) || has(self.spec.dataset.train) != has(self.spec.dataset.mix)'
          fieldPath: .spec.dataset.train
          reason: FieldValueForbidden
          message: dataset needs either train or mix, and not both
        - rule: '!has(self.spec.dataset) || !has(self.spec.dataset.eval) || !has(self.spec.dataset.evalFraction)'
          fieldPath: .spec.dataset.evalFraction
          reason: FieldValueForbidden
          message: evalFraction stands in place of eval, so only one of them can be set
        - rule: '!has(self.spec.training.keepBest) || !self.spec.training.keepBest || (has(self.spec.dataset) && (has(self.spec.dataset.eval)
            || has(self.spec.dataset.evalFraction)))'
          fieldPath: .spec.training.keepBest
          reason: FieldValueForbidden
          message: keepBest follows evaluations, so it needs dataset.eval or dataset.evalFraction
        - rule: '!has(self.spec.training.patience) || (has(self.spec.dataset) && (has(self.spec.dataset.eval) || has(self.spec.dataset.evalFraction)))'
          fieldPath: .spec.training.patience
          reason: FieldValueForbidden
          message: patience follows evaluations, so it needs dataset.eval or dataset.evalFraction
        - rule: '!has(self.spec.model) || !has(self.spec.model.problemType) || self.spec.method == ''classification'''
          fieldPath: .spec.model.problemType
          reason: FieldValueForbidden
          message: 'problemType needs method: classification'
        - rule: has(self.status) || !('memory' in self.spec.resources.limits) || !string(self.spec.resources.limits['memory']).endsWith('m')
            || size(string(self.spec.resources.limits['memory'])) > 9
          fieldPath: .spec.resources.limits
          reason: FieldValueForbidden
          message: 'in a size, m means thousandths of a byte: for megabytes, write Mi'
        - rule: has(self.status) || !('memory' in self.spec.resources.requests) || !string(self.spec.resources.requests['memory']).endsWith('m')
            || size(string(self.spec.resources.requests['memory'])) > 9
          fieldPath: .spec.resources.requests
          reason: FieldValueForbidden
          message: 'in a size, m means thousandths of a byte: for megabytes, write Mi'
        - rule: has(self.status) || !(has(self.spec.deviceMemoryLimit)) || !string(self.spec.deviceMemoryLimit).endsWith('m')
            || size(string(self.spec.deviceMemoryLimit)) > 9
          fieldPath: .spec.deviceMemoryLimit
          reason: FieldValueForbidden
          message: 'in a size, m means thousandths of a byte: for megabytes, write Mi'
        - rule: has(self.status) || !(has(self.spec.recovery.maxMemory)) || !string(self.spec.recovery.maxMemory).endsWith('m')
            || size(string(self.spec.recovery.maxMemory)) > 9
          fieldPath: .spec.recovery.maxMemory
          reason: FieldValueForbidden
          message: 'in a size, m means thousandths of a byte: for megabytes, write Mi'
        - rule: has(self.status) || !(has(self.spec.storage.size)) || !string(self.spec.storage.size).endsWith('m') || size(string(self.spec.storage.size))
            > 9
          fieldPath: .spec.storage.size
          reason: FieldValueForbidden
          message: 'in a size, m means thousandths of a byte: for megabytes, write Mi'
        - rule: self.spec.method == 'script' || has(self.spec.model)
          fieldPath: .spec.model
          reason: FieldValueForbidden
          message: 'model is required, except for method: script'
        - rule: self.spec.method == 'script' || has(self.spec.dataset)
          fieldPath: .spec.dataset
          reason: FieldValueForbidden
          message: 'dataset is required, except for method: script'
        - rule: self.spec.method == 'script' || !has(self.spec.script)
          fieldPath: .spec.script
          reason: FieldValueForbidden
          message: 'script needs method: script'
        - rule: self.spec.method == 'script' || !has(self.spec.command)
          fieldPath: .spec.command
          reason: FieldValueForbidden
          message: 'command needs method: script'
        - rule: self.spec.method == 'script' || size(self.spec.args) == 0
          fieldPath: .spec.args
          reason: FieldValueForbidden
          message: 'args needs method: script'
        - rule: '!(self.spec.method == ''script'') || has(self.spec.script) != has(self.spec.command)'
          fieldPath: .spec.script
          reason: FieldValueForbidden
          message: 'method: script needs either script or command, and not both'
        - rule: '!(self.spec.method == ''script'') || !has(self.spec.model)'
          fieldPath: .spec.model
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because the script loads its own model'
        - rule: '!(self.spec.method == ''script'') || !has(self.spec.lora)'
          fieldPath: .spec.lora
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because the script adds its own adapter'
        - rule: '!(self.spec.method == ''script'') || !has(self.spec.dataset)'
          fieldPath: .spec.dataset
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because the script loads its own data'
        - rule: '!(self.spec.method == ''script'') || !has(self.spec.training.batchSize)'
          fieldPath: .spec.training.batchSize
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because the script''s own TrainingArguments set it'
        - rule: '!(self.spec.method == ''script'') || !has(self.spec.training.microBatchSize)'
          fieldPath: .spec.training.microBatchSize
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because the script''s own TrainingArguments set it'
        - rule: '!(self.spec.method == ''script'') || !has(self.spec.training.maxSteps)'
          fieldPath: .spec.training.maxSteps
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because the script''s own TrainingArguments set it'
        - rule: '!(self.spec.method == ''script'') || !has(self.spec.training.learningRate)'
          fieldPath: .spec.training.learningRate
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because the script''s own TrainingArguments set it'
        - rule: '!(self.spec.method == ''script'') || double(self.spec.training.epochs) == 1.0'
          fieldPath: .spec.training.epochs
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because the script''s own TrainingArguments set it'
        - rule: '!(self.spec.method == ''script'') || size(dyn(self.spec.training.args)) == 0'
          fieldPath: .spec.training.args
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because the script''s own TrainingArguments set it'
        - rule: '!(self.spec.method == ''script'') || !has(self.spec.training.maxLength)'
          fieldPath: .spec.training.maxLength
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because the script tokenizes its own rows'
        - rule: '!(self.spec.method == ''script'') || !has(self.spec.training.tokenBudget)'
          fieldPath: .spec.training.tokenBudget
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because a script''s slices are bounded in rows'
        - rule: '!(self.spec.method == ''script'') || !has(self.spec.export.dropCheckpoints)'
          fieldPath: .spec.export.dropCheckpoints
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because a script may still fail after its model is exported'
        - rule: '!(self.spec.method == ''script'') || !has(self.spec.recovery.minLength)'
          fieldPath: .spec.recovery.minLength
          reason: FieldValueForbidden
          message: 'this field does not apply to method: script, because a script''s rows are never truncated'
        - rule: '!has(self.spec.training.args.per_device_train_batch_size)'
          fieldPath: .spec.training.args.per_device_train_batch_size
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.batchSize and training.microBatchSize'
        - rule: '!has(self.spec.training.args.per_device_eval_batch_size)'
          fieldPath: .spec.training.args.per_device_eval_batch_size
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.batchSize and training.microBatchSize'
        - rule: '!has(self.spec.training.args.gradient_accumulation_steps)'
          fieldPath: .spec.training.args.gradient_accumulation_steps
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.batchSize and training.microBatchSize'
        - rule: '!has(self.spec.training.args.auto_find_batch_size)'
          fieldPath: .spec.training.args.auto_find_batch_size
          reason: FieldValueForbidden
          message: 'this option cannot be set: it would change which rows a step trains on'
        - rule: '!has(self.spec.training.args.packing)'
          fieldPath: .spec.training.args.packing
          reason: FieldValueForbidden
          message: 'this option cannot be set: it would change which rows a step trains on'
        - rule: '!has(self.spec.training.args.eval_packing)'
          fieldPath: .spec.training.args.eval_packing
          reason: FieldValueForbidden
          message: 'this option cannot be set: it would change which rows a step trains on'
        - rule: '!has(self.spec.training.args.dataloader_drop_last)'
          fieldPath: .spec.training.args.dataloader_drop_last
          reason: FieldValueForbidden
          message: 'this option cannot be set: it would change which rows a step trains on'
        - rule: '!has(self.spec.training.args.ignore_data_skip)'
          fieldPath: .spec.training.args.ignore_data_skip
          reason: FieldValueForbidden
          message: 'this option cannot be set: it would change which rows a step trains on'
        - rule: '!has(self.spec.training.args.train_sampling_strategy)'
          fieldPath: .spec.training.args.train_sampling_strategy
          reason: FieldValueForbidden
          message: 'this option cannot be set: it would change which rows a step trains on'
        - rule: '!has(self.spec.training.args.shuffle_dataset)'
          fieldPath: .spec.training.args.shuffle_dataset
          reason: FieldValueForbidden
          message: 'this option cannot be set: use dataset.shuffle'
        - rule: '!has(self.spec.training.args.dataset_text_field)'
          fieldPath: .spec.training.args.dataset_text_field
          reason: FieldValueForbidden
          message: 'this option cannot be set: use dataset.columns'
        - rule: '!has(self.spec.training.args.max_length)'
          fieldPath: .spec.training.args.max_length
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.maxLength'
        - rule: '!has(self.spec.training.args.num_train_epochs)'
          fieldPath: .spec.training.args.num_train_epochs
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.epochs'
        - rule: '!has(self.spec.training.args.max_steps)'
          fieldPath: .spec.training.args.max_steps
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.maxSteps'
        - rule: '!has(self.spec.training.args.learning_rate)'
          fieldPath: .spec.training.args.learning_rate
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.learningRate'
        - rule: '!has(self.spec.training.args.bf16)'
          fieldPath: .spec.training.args.bf16
          reason: FieldValueForbidden
          message: 'this option cannot be set: use model.dtype'
        - rule: '!has(self.spec.training.args.fp16)'
          fieldPath: .spec.training.args.fp16
          reason: FieldValueForbidden
          message: 'this option cannot be set: use model.dtype'
        - rule: '!has(self.spec.training.args.bf16_full_eval)'
          fieldPath: .spec.training.args.bf16_full_eval
          reason: FieldValueForbidden
          message: 'this option cannot be set: use model.dtype'
        - rule: '!has(self.spec.training.args.fp16_full_eval)'
          fieldPath: .spec.training.args.fp16_full_eval
          reason: FieldValueForbidden
          message: 'this option cannot be set: use model.dtype'
        - rule: '!has(self.spec.training.args.trust_remote_code)'
          fieldPath: .spec.training.args.trust_remote_code
          reason: FieldValueForbidden
          message: 'this option cannot be set: use model.trustRemoteCode'
        - rule: '!has(self.spec.training.args.model_init_kwargs)'
          fieldPath: .spec.training.args.model_init_kwargs
          reason: FieldValueForbidden
          message: 'this option cannot be set: use spec.model'
        - rule: '!has(self.spec.training.args.save_strategy)'
          fieldPath: .spec.training.args.save_strategy
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.saveSteps and training.keepCheckpoints'
        - rule: '!has(self.spec.training.args.save_steps)'
          fieldPath: .spec.training.args.save_steps
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.saveSteps and training.keepCheckpoints'
        - rule: '!has(self.spec.training.args.save_total_limit)'
          fieldPath: .spec.training.args.save_total_limit
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.saveSteps and training.keepCheckpoints'
        - rule: '!has(self.spec.training.args.save_only_model)'
          fieldPath: .spec.training.args.save_only_model
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.saveSteps and training.keepCheckpoints'
        - rule: '!has(self.spec.training.args.save_on_each_node)'
          fieldPath: .spec.training.args.save_on_each_node
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.saveSteps and training.keepCheckpoints'
        - rule: '!has(self.spec.training.args.enable_jit_checkpoint)'
          fieldPath: .spec.training.args.enable_jit_checkpoint
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.saveSteps and training.keepCheckpoints'
        - rule: '!has(self.spec.training.args.fsdp)'
          fieldPath: .spec.training.args.fsdp
          reason: FieldValueForbidden
          message: 'this option cannot be set: use spec.distributed'
        - rule: '!has(self.spec.training.args.fsdp_config)'
          fieldPath: .spec.training.args.fsdp_config
          reason: FieldValueForbidden
          message: 'this option cannot be set: use spec.distributed'
        - rule: '!has(self.spec.training.args.deepspeed)'
          fieldPath: .spec.training.args.deepspeed
          reason: FieldValueForbidden
          message: 'this option cannot be set: use spec.distributed'
        - rule: '!has(self.spec.training.args.parallelism_config)'
          fieldPath: .spec.training.args.parallelism_config
          reason: FieldValueForbidden
          message: 'this option cannot be set: use spec.distributed'
        - rule: '!has(self.spec.training.args.accelerator_config)'
          fieldPath: .spec.training.args.accelerator_config
          reason: FieldValueForbidden
          message: 'this option cannot be set: use spec.distributed'
        - rule: '!has(self.spec.training.args.output_dir)'
          fieldPath: .spec.training.args.output_dir
          reason: FieldValueForbidden
          message: 'this option cannot be set: Tuneguard sets it'
        - rule: '!has(self.spec.training.args.resume_from_checkpoint)'
          fieldPath: .spec.training.args.resume_from_checkpoint
          reason: FieldValueForbidden
          message: 'this option cannot be set: Tuneguard sets it'
        - rule: '!has(self.spec.training.args.use_cpu)'
          fieldPath: .spec.training.args.use_cpu
          reason: FieldValueForbidden
          message: 'this option cannot be set: Tuneguard sets it'
        - rule: '!has(self.spec.training.args.dataset_kwargs)'
          fieldPath: .spec.training.args.dataset_kwargs
          reason: FieldValueForbidden
          message: 'this option cannot be set: Tuneguard sets it'
        - rule: '!has(self.spec.training.args.truncation_mode)'
          fieldPath: .spec.training.args.truncation_mode
          reason: FieldValueForbidden
          message: 'this option cannot be set: Tuneguard sets it'
        - rule: '!has(self.spec.training.args.average_tokens_across_devices)'
          fieldPath: .spec.training.args.average_tokens_across_devices
          reason: FieldValueForbidden
          message: 'this option cannot be set: Tuneguard sets it'
        - rule: '!has(self.spec.training.args.logging_nan_inf_filter)'
          fieldPath: .spec.training.args.logging_nan_inf_filter
          reason: FieldValueForbidden
          message: 'this option cannot be set: Tuneguard sets it'
        - rule: '!has(self.spec.training.args.chat_template_path)'
          fieldPath: .spec.training.args.chat_template_path
          reason: FieldValueForbidden
          message: 'this option cannot be set: use model.chatTemplate'
        - rule: '!has(self.spec.training.args.load_best_model_at_end)'
          fieldPath: .spec.training.args.load_best_model_at_end
          reason: FieldValueForbidden
          message: 'this option cannot be set: use training.keepBest'
        - rule: '!has(self.spec.training.args.sync_ref_model)'
          fieldPath: .spec.training.args.sync_ref_model
          reason: FieldValueForbidden
          message: 'this option cannot be set: it needs a second copy of the model'
        - rule: '!has(self.spec.training.args.precompute_ref_log_probs)'
          fieldPath: .spec.training.args.precompute_ref_log_probs
          reason: FieldValueForbidden
          message: 'this option cannot be set: Tuneguard sets it'
        - rule: '!has(self.spec.training.args.precompute_ref_batch_size)'
          fieldPath: .spec.training.args.precompute_ref_batch_size
          reason: FieldValueForbidden
          message: 'this option cannot be set: Tuneguard sets it'
        - rule: '!has(self.spec.training.args.predict_with_generate)'
          fieldPath: .spec.training.args.predict_with_generate
          reason: FieldValueForbidden
          message: 'this option cannot be set: Tuneguard does not support it'
        - rule: '!has(self.spec.training.args.push_to_hub)'
          fieldPath: .spec.training.args.push_to_hub
          reason: FieldValueForbidden
          message: 'this option cannot be set: use export.push'
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || ((has(self.spec.method) == has(oldSelf.spec.method)
            && (!has(self.spec.method) || self.spec.method == oldSelf.spec.method)))'
          fieldPath: .spec.method
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || ((has(self.spec.rewards) == has(oldSelf.spec.rewards)
            && (!has(self.spec.rewards) || self.spec.rewards == oldSelf.spec.rewards)))'
          fieldPath: .spec.rewards
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (has(self.spec.lora) == has(oldSelf.spec.lora))'
          fieldPath: .spec.lora
          reason: FieldValueForbidden
          message: this field cannot be added or removed, because the job's checkpoints depend on it; undo the edit, or raise
            spec.startOver above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (has(self.spec.training.patience)
            == has(oldSelf.spec.training.patience))'
          fieldPath: .spec.training.patience
          reason: FieldValueForbidden
          message: this field cannot be added or removed, because the job's checkpoints depend on it; undo the edit, or raise
            spec.startOver above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.model) && has(oldSelf.spec.model))
            || (has(self.spec.model.name) == has(oldSelf.spec.model.name) && (!has(self.spec.model.name) || self.spec.model.name
            == oldSelf.spec.model.name)))'
          fieldPath: .spec.model.name
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.model) && has(oldSelf.spec.model))
            || (has(self.spec.model.revision) == has(oldSelf.spec.model.revision) && (!has(self.spec.model.revision) || self.spec.model.revision
            == oldSelf.spec.model.revision)))'
          fieldPath: .spec.model.revision
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.model) && has(oldSelf.spec.model))
            || (has(self.spec.model.dtype) == has(oldSelf.spec.model.dtype) && (!has(self.spec.model.dtype) || self.spec.model.dtype
            == oldSelf.spec.model.dtype)))'
          fieldPath: .spec.model.dtype
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.model) && has(oldSelf.spec.model))
            || (has(self.spec.model.masterWeights) == has(oldSelf.spec.model.masterWeights) && (!has(self.spec.model.masterWeights)
            || self.spec.model.masterWeights == oldSelf.spec.model.masterWeights)))'
          fieldPath: .spec.model.masterWeights
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.model) && has(oldSelf.spec.model))
            || (has(self.spec.model.quantization) == has(oldSelf.spec.model.quantization) && (!has(self.spec.model.quantization)
            || self.spec.model.quantization == oldSelf.spec.model.quantization)))'
          fieldPath: .spec.model.quantization
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.model) && has(oldSelf.spec.model))
            || (has(self.spec.model.trustRemoteCode) == has(oldSelf.spec.model.trustRemoteCode) && (!has(self.spec.model.trustRemoteCode)
            || self.spec.model.trustRemoteCode == oldSelf.spec.model.trustRemoteCode)))'
          fieldPath: .spec.model.trustRemoteCode
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.model) && has(oldSelf.spec.model))
            || (has(self.spec.model.chatTemplate) == has(oldSelf.spec.model.chatTemplate) && (!has(self.spec.model.chatTemplate)
            || self.spec.model.chatTemplate == oldSelf.spec.model.chatTemplate)))'
          fieldPath: .spec.model.chatTemplate
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.model) && has(oldSelf.spec.model))
            || (has(self.spec.model.addTokens) == has(oldSelf.spec.model.addTokens) && (!has(self.spec.model.addTokens) ||
            self.spec.model.addTokens == oldSelf.spec.model.addTokens)))'
          fieldPath: .spec.model.addTokens
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.model) && has(oldSelf.spec.model))
            || (has(self.spec.model.problemType) == has(oldSelf.spec.model.problemType) && (!has(self.spec.model.problemType)
            || self.spec.model.problemType == oldSelf.spec.model.problemType)))'
          fieldPath: .spec.model.problemType
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.lora) && has(oldSelf.spec.lora))
            || (has(self.spec.lora.r) == has(oldSelf.spec.lora.r) && (!has(self.spec.lora.r) || self.spec.lora.r == oldSelf.spec.lora.r)))'
          fieldPath: .spec.lora.r
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.lora) && has(oldSelf.spec.lora))
            || (has(self.spec.lora.alpha) == has(oldSelf.spec.lora.alpha) && (!has(self.spec.lora.alpha) || self.spec.lora.alpha
            == oldSelf.spec.lora.alpha)))'
          fieldPath: .spec.lora.alpha
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.lora) && has(oldSelf.spec.lora))
            || (has(self.spec.lora.dropout) == has(oldSelf.spec.lora.dropout) && (!has(self.spec.lora.dropout) || self.spec.lora.dropout
            == oldSelf.spec.lora.dropout)))'
          fieldPath: .spec.lora.dropout
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.lora) && has(oldSelf.spec.lora))
            || self.spec.lora == oldSelf.spec.lora || !((has(self.spec.lora.r) == has(oldSelf.spec.lora.r) && (!has(self.spec.lora.r)
            || self.spec.lora.r == oldSelf.spec.lora.r)) && (has(self.spec.lora.alpha) == has(oldSelf.spec.lora.alpha) &&
            (!has(self.spec.lora.alpha) || self.spec.lora.alpha == oldSelf.spec.lora.alpha)) && (has(self.spec.lora.dropout)
            == has(oldSelf.spec.lora.dropout) && (!has(self.spec.lora.dropout) || self.spec.lora.dropout == oldSelf.spec.lora.dropout))
            && (has(self.spec.lora.args) == has(oldSelf.spec.lora.args) && (!has(self.spec.lora.args) || self.spec.lora.args
            == oldSelf.spec.lora.args))))'
          fieldPath: .spec.lora.targetModules
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.lora) && has(oldSelf.spec.lora))
            || (has(self.spec.lora.args) == has(oldSelf.spec.lora.args) && (!has(self.spec.lora.args) || self.spec.lora.args
            == oldSelf.spec.lora.args)))'
          fieldPath: .spec.lora.args
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.dataset) && has(oldSelf.spec.dataset))
            || (has(self.spec.dataset.train) == has(oldSelf.spec.dataset.train) && (!has(self.spec.dataset.train) || self.spec.dataset.train
            == oldSelf.spec.dataset.train)))'
          fieldPath: .spec.dataset.train
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.dataset) && has(oldSelf.spec.dataset))
            || (has(self.spec.dataset.mix) == has(oldSelf.spec.dataset.mix) && (!has(self.spec.dataset.mix) || self.spec.dataset.mix
            == oldSelf.spec.dataset.mix)))'
          fieldPath: .spec.dataset.mix
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.dataset) && has(oldSelf.spec.dataset))
            || (has(self.spec.dataset.maxRows) == has(oldSelf.spec.dataset.maxRows) && (!has(self.spec.dataset.maxRows) ||
            self.spec.dataset.maxRows == oldSelf.spec.dataset.maxRows)))'
          fieldPath: .spec.dataset.maxRows
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.dataset) && has(oldSelf.spec.dataset))
            || (has(self.spec.dataset.evalFraction) == has(oldSelf.spec.dataset.evalFraction) && (!has(self.spec.dataset.evalFraction)
            || self.spec.dataset.evalFraction == oldSelf.spec.dataset.evalFraction)))'
          fieldPath: .spec.dataset.evalFraction
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.dataset) && has(oldSelf.spec.dataset))
            || (has(self.spec.dataset.columns) == has(oldSelf.spec.dataset.columns) && (!has(self.spec.dataset.columns) ||
            self.spec.dataset.columns == oldSelf.spec.dataset.columns)))'
          fieldPath: .spec.dataset.columns
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.dataset) && has(oldSelf.spec.dataset))
            || (has(self.spec.dataset.encoding) == has(oldSelf.spec.dataset.encoding) && (!has(self.spec.dataset.encoding)
            || self.spec.dataset.encoding == oldSelf.spec.dataset.encoding)))'
          fieldPath: .spec.dataset.encoding
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.dataset) && has(oldSelf.spec.dataset))
            || (has(self.spec.dataset.shuffle) == has(oldSelf.spec.dataset.shuffle) && (!has(self.spec.dataset.shuffle) ||
            self.spec.dataset.shuffle == oldSelf.spec.dataset.shuffle)))'
          fieldPath: .spec.dataset.shuffle
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.training) && has(oldSelf.spec.training))
            || (has(self.spec.training.batchSize) == has(oldSelf.spec.training.batchSize) && (!has(self.spec.training.batchSize)
            || self.spec.training.batchSize == oldSelf.spec.training.batchSize)))'
          fieldPath: .spec.training.batchSize
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.training) && has(oldSelf.spec.training))
            || (has(self.spec.training.maxLength) == has(oldSelf.spec.training.maxLength) && (!has(self.spec.training.maxLength)
            || self.spec.training.maxLength == oldSelf.spec.training.maxLength)))'
          fieldPath: .spec.training.maxLength
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.training) && has(oldSelf.spec.training))
            || (has(self.spec.training.learningRate) == has(oldSelf.spec.training.learningRate) && (!has(self.spec.training.learningRate)
            || self.spec.training.learningRate == oldSelf.spec.training.learningRate)))'
          fieldPath: .spec.training.learningRate
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.training) && has(oldSelf.spec.training))
            || (has(self.spec.training.keepBest) == has(oldSelf.spec.training.keepBest) && (!has(self.spec.training.keepBest)
            || self.spec.training.keepBest == oldSelf.spec.training.keepBest)))'
          fieldPath: .spec.training.keepBest
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.training) && has(oldSelf.spec.training))
            || (has(self.spec.training.args) == has(oldSelf.spec.training.args) && (!has(self.spec.training.args) || self.spec.training.args
            == oldSelf.spec.training.args)))'
          fieldPath: .spec.training.args
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.storage) && has(oldSelf.spec.storage))
            || (has(self.spec.storage.claimName) == has(oldSelf.spec.storage.claimName) && (!has(self.spec.storage.claimName)
            || self.spec.storage.claimName == oldSelf.spec.storage.claimName)))'
          fieldPath: .spec.storage.claimName
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.storage) && has(oldSelf.spec.storage))
            || (has(self.spec.storage.size) == has(oldSelf.spec.storage.size) && (!has(self.spec.storage.size) || self.spec.storage.size
            == oldSelf.spec.storage.size)))'
          fieldPath: .spec.storage.size
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.storage) && has(oldSelf.spec.storage))
            || (has(self.spec.storage.storageClassName) == has(oldSelf.spec.storage.storageClassName) && (!has(self.spec.storage.storageClassName)
            || self.spec.storage.storageClassName == oldSelf.spec.storage.storageClassName)))'
          fieldPath: .spec.storage.storageClassName
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.storage) && has(oldSelf.spec.storage))
            || (has(self.spec.storage.accessModes) == has(oldSelf.spec.storage.accessModes) && (!has(self.spec.storage.accessModes)
            || self.spec.storage.accessModes == oldSelf.spec.storage.accessModes)))'
          fieldPath: .spec.storage.accessModes
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.storage) && has(oldSelf.spec.storage))
            || (has(self.spec.storage.outputPath) == has(oldSelf.spec.storage.outputPath) && (!has(self.spec.storage.outputPath)
            || self.spec.storage.outputPath == oldSelf.spec.storage.outputPath)))'
          fieldPath: .spec.storage.outputPath
          reason: FieldValueForbidden
          message: this field cannot change, because the job's checkpoints depend on it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(self.spec.dataset) && has(oldSelf.spec.dataset))
            || (has(self.spec.dataset.eval) == has(oldSelf.spec.dataset.eval) && (!has(self.spec.dataset.eval) || self.spec.dataset.eval
            == oldSelf.spec.dataset.eval)) || !(has(self.spec.training.patience) || (has(self.spec.training.keepBest) && self.spec.training.keepBest)))'
          fieldPath: .spec.dataset.eval
          reason: FieldValueForbidden
          message: this field cannot change, because the best step was chosen by it; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (self.spec.distributed == oldSelf.spec.distributed
            || (!(self.spec.method == ''script'') && !has(self.spec.distributed.config) && (!has(self.spec.training.args.optim)
            || self.spec.training.args.optim in [''adamw_torch_fused'', ''adamw_torch'']) && !(oldSelf.spec.method == ''script'')
            && !has(oldSelf.spec.distributed.config) && (!has(oldSelf.spec.training.args.optim) || oldSelf.spec.training.args.optim
            in [''adamw_torch_fused'', ''adamw_torch''])) || (!(self.spec.method == ''script'') && self.spec.distributed.strategy
            == ''ddp'' && !(oldSelf.spec.method == ''script'') && oldSelf.spec.distributed.strategy == ''ddp''))'
          fieldPath: .spec.distributed
          reason: FieldValueForbidden
          message: this field cannot change, because the checkpoints of a script, of a job with distributed.config, and of
            an optim other than adamw_torch(_fused) are tied to how they were sharded; undo the edit, or raise spec.startOver
            above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(self.spec.distributed == oldSelf.spec.distributed)
            || (has(self.spec.distributed.processesPerNode) ? self.spec.distributed.processesPerNode : ((''nvidia.com/gpu''
            in self.spec.resources.limits ? int(self.spec.resources.limits[''nvidia.com/gpu'']) : 0) > 1 ? (''nvidia.com/gpu''
            in self.spec.resources.limits ? int(self.spec.resources.limits[''nvidia.com/gpu'']) : 0) : 1)) == (has(oldSelf.spec.distributed.processesPerNode)
            ? oldSelf.spec.distributed.processesPerNode : ((''nvidia.com/gpu'' in oldSelf.spec.resources.limits ? int(oldSelf.spec.resources.limits[''nvidia.com/gpu''])
            : 0) > 1 ? (''nvidia.com/gpu'' in oldSelf.spec.resources.limits ? int(oldSelf.spec.resources.limits[''nvidia.com/gpu''])
            : 0) : 1)) || (!(self.spec.method == ''script'') && !has(self.spec.distributed.config) && (!has(self.spec.training.args.optim)
            || self.spec.training.args.optim in [''adamw_torch_fused'', ''adamw_torch'']) && !(oldSelf.spec.method == ''script'')
            && !has(oldSelf.spec.distributed.config) && (!has(oldSelf.spec.training.args.optim) || oldSelf.spec.training.args.optim
            in [''adamw_torch_fused'', ''adamw_torch''])) || (!(self.spec.method == ''script'') && self.spec.distributed.strategy
            == ''ddp'' && !(oldSelf.spec.method == ''script'') && oldSelf.spec.distributed.strategy == ''ddp''))'
          fieldPath: .spec.resources.limits
          reason: FieldValueForbidden
          message: the nvidia.com/gpu limit sets the number of ranks, which cannot change, because the checkpoints of a script,
            of a job with distributed.config, and of an optim other than adamw_torch(_fused) are tied to how they were sharded;
            undo the edit, or raise spec.startOver above status.edition.startOver to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(oldSelf.status.phase) &&
            oldSelf.status.phase == ''Succeeded'' && has(oldSelf.status.step)) || !has(self.spec.training.maxSteps) || self.spec.training.maxSteps
            >= oldSelf.status.step)'
          fieldPath: .spec.training.maxSteps
          reason: FieldValueForbidden
          message: a job that has succeeded can only be made longer; undo the edit, or raise spec.startOver above status.edition.startOver
            to train from step 0
        - rule: 'self.status.step != oldSelf.status.step || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || (has(oldSelf.status.edition) && !oldSelf.status.edition.locked) || (has(self.spec.startOver) ? self.spec.startOver
            : 0) > (has(oldSelf.status.edition) ? oldSelf.status.edition.startOver : 0) || (!(has(oldSelf.status.phase) &&
            oldSelf.status.phase == ''Succeeded'' && has(oldSelf.status.step)) || has(self.spec.training.maxSteps) || has(oldSelf.spec.training.maxSteps)
            || double(self.spec.training.epochs) >= double(oldSelf.spec.training.epochs))'
          fieldPath: .spec.training.epochs
          reason: FieldValueForbidden
          message: a job that has succeeded can only be made longer; undo the edit, or raise spec.startOver above status.edition.startOver
            to train from step 0
        - rule: 'self.spec.method == ''script'' || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt
            == 0 || has(oldSelf.status.batchSize) || (self.spec.distributed == oldSelf.spec.distributed && (has(self.spec.distributed.processesPerNode)
            ? self.spec.distributed.processesPerNode : ((''nvidia.com/gpu'' in self.spec.resources.limits ? int(self.spec.resources.limits[''nvidia.com/gpu''])
            : 0) > 1 ? (''nvidia.com/gpu'' in self.spec.resources.limits ? int(self.spec.resources.limits[''nvidia.com/gpu''])
            : 0) : 1)) == (has(oldSelf.spec.distributed.processesPerNode) ? oldSelf.spec.distributed.processesPerNode : ((''nvidia.com/gpu''
            in oldSelf.spec.resources.limits ? int(oldSelf.spec.resources.limits[''nvidia.com/gpu'']) : 0) > 1 ? (''nvidia.com/gpu''
            in oldSelf.spec.resources.limits ? int(oldSelf.spec.resources.limits[''nvidia.com/gpu'']) : 0) : 1)))'
          fieldPath: .spec.distributed
          reason: FieldValueForbidden
          message: the ranks cannot change until a controller of version 0.3.0 or later has recorded status.batchSize
        - rule: '(has(self.spec.startOver) ? self.spec.startOver : 0) >= (has(oldSelf.spec.startOver) ? oldSelf.spec.startOver
            : 0) || !has(oldSelf.status) || !has(oldSelf.status.attempt) || oldSelf.status.attempt == 0 || (has(oldSelf.status.edition)
            && oldSelf.status.edition.startOver >= (has(oldSelf.spec.startOver) ? oldSelf.spec.startOver : 0))'
          fieldPath: .spec.startOver
          reason: FieldValueForbidden
          message: this field cannot be lowered until the controller has started the job over
        - rule: self.status.step != oldSelf.status.step || ((!('memory' in self.spec.resources.limits) || !string(self.spec.resources.limits['memory']).endsWith('m')
            || size(string(self.spec.resources.limits['memory'])) > 9) && (!('memory' in self.spec.resources.requests) ||
            !string(self.spec.resources.requests['memory']).endsWith('m') || size(string(self.spec.resources.requests['memory']))
            > 9) && (!(has(self.spec.deviceMemoryLimit)) || !string(self.spec.deviceMemoryLimit).endsWith('m') || size(string(self.spec.deviceMemoryLimit))
            > 9) && (!(has(self.spec.recovery.maxMemory)) || !string(self.spec.recovery.maxMemory).endsWith('m') || size(string(self.spec.recovery.maxMemory))
            > 9) && (!(has(self.spec.storage.size)) || !string(self.spec.storage.size).endsWith('m') || size(string(self.spec.storage.size))
            > 9)) || self.spec == oldSelf.spec
          fieldPath: .spec
          reason: FieldValueForbidden
          message: 'in a size, m means thousandths of a byte: for megabytes, write Mi'
