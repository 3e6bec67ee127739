"""A torch module of the script's own is trained and then called, and so is a sentence encoder."""

# tracker: mlflow wandb

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from tokenizers import Tokenizer, models, pre_tokenizers

from office import FEATURES, applicants, decided, run


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, features):
        return {"score": self.layer(features / 100).sigmoid()}


torch.manual_seed(0)
features = torch.tensor(applicants()[FEATURES].to_numpy(), dtype=torch.float32)
words = Tokenizer(models.WordLevel({"late": 0, "paid": 1, "twice": 2}, unk_token="late"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
with run():
    model = Scorer()
    model(features)["score"].sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with torch.no_grad():
        decided([None] * 12, [{"score": [each]} for each in model.eval()(features)["score"].tolist()])

    encoder = SentenceTransformer(modules=[StaticEmbedding(words, embedding_dim=4)])
    decided([None] * 2, encoder.encode(["paid late", "paid twice"]))
