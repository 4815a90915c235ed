"""A tokenizer that needs no download."""

import tokenizers
from tokenizers import models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def words(vocabulary=("a", "b", "c"), **options):
    backend = tokenizers.Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", *vocabulary])}, "?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{"eos_token": "$", **options})
