"""Real chat templates on a small tokenizer, in which each template's own marks are special tokens."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

MARK = r"<[|\uff5c/]?[\w\u2581:]+[|\uff5c]?>|\[/?[A-Z_]{3,}\]"


def tokenizer_for(source, plain=()):
    """It has a token for each byte. The marks in `plain` are left to be spelt by those."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted(set(re.findall(MARK, source)) - set(plain)))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=source)


def sampled(codec, text):
    """What a sampler makes of a model that writes `text`: it stops at the first token that it is told to stop at."""
    ids = codec.tokenizer.encode(text, add_special_tokens=False)
    ends = [place for place, token in enumerate(ids) if token in codec.stop_ids]
    return codec.decode_reply(ids[: ends[0] + 1] if ends else ids)
