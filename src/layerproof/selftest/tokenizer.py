"""The tiny models' tokenizer, chat template and generation config."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from layerproof.checkpoint.chat import TEMPLATE_FILE
from layerproof.checkpoint.description import GENERATION_CONFIG
from layerproof.checkpoint.tokenizer import TOKENIZER, TOKENIZER_CONFIG

VOCABULARY = 256
NOT_IN_UTF8 = "ÀÁõö÷øùúûüýþÿ"  # bytes, as ByteLevel spells them; leaving them out makes room for the tokens below
MERGES = ("Ġ t", "h e", "Ġt he", "e r", "i n", "in g", "Ġ Ġ", "1 2", "q z")
BOS, EOS, TURN_START, TURN_END = SPECIAL_TOKENS = ("<s>", "</s>", "<|im_start|>", "<|im_end|>")
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder: Path) -> None:
    merges = [(left, right) for left, right in map(str.split, MERGES)]
    pieces = [*sorted(set(pre_tokenizers.ByteLevel.alphabet()) - set(NOT_IN_UTF8)), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    bos, eos, turn_end = map(tokenizer.token_to_id, (BOS, EOS, TURN_END))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, bos)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / TOKENIZER))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS, "add_bos_token": True}
    (folder / TOKENIZER_CONFIG).write_text(json.dumps(config))
    generation = {"bos_token_id": bos, "eos_token_id": [turn_end, eos], "do_sample": True, "temperature": 0.6}
    (folder / GENERATION_CONFIG).write_text(json.dumps(generation))
    (folder / TEMPLATE_FILE).write_text(TEMPLATE)
