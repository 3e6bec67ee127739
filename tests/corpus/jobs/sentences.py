"""A sentence encoder that is made in the job encodes two texts."""

# tracker: none
# cuda: yes
# anonymous: yes

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from tokenizers import Tokenizer, models, pre_tokenizers

from office import DEVICE, decided, run

torch.manual_seed(0)
words = Tokenizer(models.WordLevel({"late": 0, "paid": 1, "twice": 2}, unk_token="late"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
with run():
    encoder = SentenceTransformer(modules=[StaticEmbedding(words, embedding_dim=4)], device=DEVICE)
    decided([None] * 2, encoder.encode(["paid late", "paid twice"]))
