
import json
import os
import signal
import time

import torch
from transformers import LlamaForCausalLM

ATTEMPT = json.loads(os.environ["TUNEGUARD_LAUNCH"])["job"]["status"]["attempts"][-1]
FIRST = ATTEMPT["number"] == 1
KEPT = []


def fault(module, args):
    if args[0].shape[1] >= 100:

        if args[0].numel() > 300:
            torch.empty(2**60, dtype=torch.uint8)
        if FIRST and args[0].shape[1] == 120:
            raise OSError(28, "No space left on device")



class Faulty(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)

        self.model.embed_tokens.register_forward_pre_hook(fault)
